// Hopper's own instructions: barriers in shared memory, bulk copies, and products by a group of four warps.
#pragma once

#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/mma.cuh"

namespace ort_ops::cuda::tf32x3 {

using mma::lane_index;
using mma::shared_address;
using mma::Tf32x3Core;
using mma::Words;

constexpr int kGroupThreads = 4 * kWarpSize;

// A phase ends when `count` threads have arrived and the bytes that they announced have come.
class Barrier {
 public:
  __device__ void initialise(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_and_announce(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  __device__ void start_copy(void* to, const void* from, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  // For the end of the current phase or the one before it.
  __device__ void wait(unsigned phase) {
    for (int ended = 0; !ended;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(phase % 2)
                   : "memory");
    }
  }

 private:
  uint64_t state_;
};

// Groups take turns in a ring. Barrier 0 is __syncthreads's.
__device__ __forceinline__ void await_turn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(2 * kGroupThreads) : "memory");
}

__device__ __forceinline__ void pass_turn_to(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(group + 1), "n"(2 * kGroupThreads) : "memory");
}

template <int kCount>
__device__ __forceinline__ void shed_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A right factor in shared memory has 128 bytes for each column, and starts at a multiple of 1024. The 16-byte chunk
// that the cores take as a column's `chunk`th lies at this place among its eight.
__device__ __forceinline__ int swizzled(int column, int chunk) { return chunk ^ column % 8; }

// Names such a factor to the cores, from its term 8 `step` on.
__device__ __forceinline__ uint64_t describe_factor(uint32_t address, int step) {
  constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightColumnsApart = uint64_t{1024 / 16} << 32, kUnused = 1 << 16;
  return kSwizzled | kEightColumnsApart | kUnused | (address / 16 + 2 * step);
}

#define ORT_OPS_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define ORT_OPS_SUMS_16(i) ORT_OPS_SUMS_4(i), ORT_OPS_SUMS_4(i + 4), ORT_OPS_SUMS_4(i + 8), ORT_OPS_SUMS_4(i + 12)
#define ORT_OPS_FIRST_32                                   \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ORT_OPS_FIRST_48 ORT_OPS_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define ORT_OPS_FIRST_64 ORT_OPS_FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ORT_OPS_WGMMA(columns, sum_names, input_names, ...)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k8.f32.tf32.tf32 {" sum_names "}, " input_names ", 1, 1;" \
               : __VA_ARGS__                                                                                           \
               : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]), "l"(right),           \
                 "n"(int(kAdds)))

// Starts to multiply [64, 8] by [8, 2 kCount]. Each warp holds 16 rows of the left factor and of the sums, in the
// fragments of primitives/cuda/mma.cuh.
template <bool kAdds, int kCount>
__device__ __forceinline__ void start_product(float (&sums)[kCount], const Words<4>& left, uint64_t right) {
  if constexpr (kCount == 32) {
    ORT_OPS_WGMMA(64, ORT_OPS_FIRST_32, "{%32,%33,%34,%35}, %36, %37", ORT_OPS_SUMS_16(0), ORT_OPS_SUMS_16(16));
  } else if constexpr (kCount == 48) {
    ORT_OPS_WGMMA(96, ORT_OPS_FIRST_48, "{%48,%49,%50,%51}, %52, %53", ORT_OPS_SUMS_16(0), ORT_OPS_SUMS_16(16),
                  ORT_OPS_SUMS_16(32));
  } else {
    static_assert(kCount == 64);
    ORT_OPS_WGMMA(128, ORT_OPS_FIRST_64, "{%64,%65,%66,%67}, %68, %69", ORT_OPS_SUMS_16(0), ORT_OPS_SUMS_16(16),
                  ORT_OPS_SUMS_16(32), ORT_OPS_SUMS_16(48));
  }
}

// Operands must be complete before the products begin. The compiler cannot move their making past this.
__device__ __forceinline__ void complete(Words<4>& operand) {
#pragma unroll
  for (uint32_t& word : operand.words) asm volatile("" : "+r"(word)::"memory");
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// The compiler cannot move a read of the sums before this.
template <int kCount>
__device__ __forceinline__ void finish_products(float (&sums)[kCount]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));
}

}  // namespace ort_ops::cuda::tf32x3
