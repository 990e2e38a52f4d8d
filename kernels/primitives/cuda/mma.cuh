// Tensor-core instructions, for Ampere and newer. A warp multiplies a left fragment of 16 rows and 32 bytes by a right
// one of 8 columns. Lane 4 g + t holds columns 2 t and 2 t + 1 of the result, in rows g and g + 8.
#pragma once

#include "plugin/types.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
// Such kernels are never launched (see has_tensor_cores), and compile sooner if they end at once.
#define ORT_OPS_NEEDS_AMPERE(L) \
  if (sizeof(L) > 0) return /* a bare return would draw a warning */
#define ORT_OPS_AMPERE_ASM(...) __trap()
#else
#define ORT_OPS_NEEDS_AMPERE(L)
#define ORT_OPS_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#endif

#define ORT_OPS_MMA(shape_and_types, c, a, b)                                                                \
  ORT_OPS_AMPERE_ASM("mma.sync.aligned." shape_and_types                                                     \
                     ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),              \
                     "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), \
                     "r"(a.words[3]), "r"(b.words[0]), "r"(b.words[1]))

namespace ort_ops::cuda::mma {

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

template <int kCount>
struct Words {
  uint32_t words[kCount];
};

// Four matrices of 8 rows and 16 bytes from shared memory. Each lane gives the address of one row.
template <bool kTransposed = false>
__device__ __forceinline__ Words<4> load_matrices(uint32_t address) {
  Words<4> r{};
  if constexpr (kTransposed) {
    ORT_OPS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r.words[0]),
                       "=r"(r.words[1]), "=r"(r.words[2]), "=r"(r.words[3]) : "r"(address));
  } else {
    ORT_OPS_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r.words[0]),
                       "=r"(r.words[1]), "=r"(r.words[2]), "=r"(r.words[3]) : "r"(address));
  }
  return r;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy 16 bytes to shared memory, or to write zeros there.
__device__ __forceinline__ void start_copy(void* to, const void* from, bool exists) {
  ORT_OPS_AMPERE_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                     "r"(exists ? 16 : 0));
}

// Waits for the whole block's copies.
__device__ __forceinline__ void finish_copies() {
  ORT_OPS_AMPERE_ASM("cp.async.wait_all;" :: : "memory");
  __syncthreads();
}

__device__ __forceinline__ int warp_min(int value) {
  ORT_OPS_AMPERE_ASM("redux.sync.min.s32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

__device__ __forceinline__ int warp_max(int value) { return -warp_min(-value); }

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each kind of core turns the words of a fragment into an `Operand`, and adds the product of two to a result.
template <class T>
struct HalfCore {
  using Element = T;
  static constexpr bool kExact = false;
  template <int kCount>
  using Operand = Words<kCount>;

  template <int kCount>
  static __device__ __forceinline__ Words<kCount> prepare(Words<kCount> raw) {
    return raw;
  }

  static __device__ __forceinline__ uint32_t pack(float low, float high) {
    uint32_t pair = 0;
    if constexpr (std::is_same_v<T, Float16>) {
      ORT_OPS_AMPERE_ASM("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      ORT_OPS_AMPERE_ASM("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  static __device__ __forceinline__ void multiply(float (&c)[4], const Words<4>& a, const Words<2>& b) {
    if constexpr (std::is_same_v<T, Float16>) {
      ORT_OPS_MMA("m16n8k16.row.col.f32.f16.f16", c, a, b);
    } else {
      ORT_OPS_MMA("m16n8k16.row.col.f32.bf16.bf16", c, a, b);
    }
  }
};

struct Tf32Core {
  using Element = float;
  static constexpr bool kExact = false;
  template <int kCount>
  using Operand = Words<kCount>;

  // The core cuts off 13 bits, which on average shrinks a number by this factor. Unlike a conversion, making up for it
  // takes one instruction.
  template <int kCount>
  static __device__ __forceinline__ Words<kCount> prepare(Words<kCount> raw) {
#pragma unroll
    for (uint32_t& word : raw.words) word = __float_as_uint(__uint_as_float(word) * 1.000352f);
    return raw;
  }

  static __device__ __forceinline__ void multiply(float (&c)[4], const Words<4>& a, const Words<2>& b) {
    ORT_OPS_MMA("m16n8k8.row.col.f32.tf32.tf32", c, a, b);
  }
};

// Float32 as the sum of two TF32 numbers. The product of the two small parts is below float32's rounding.
struct Tf32x3Core {
  using Element = float;
  static constexpr bool kExact = true;
  template <int kCount>
  struct Operand {
    Words<kCount> large, small;
  };

  template <int kCount>
  static __device__ __forceinline__ Operand<kCount> prepare(Words<kCount> raw) {
    Operand<kCount> parts;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      parts.large.words[i] = (raw.words[i] + 0x1000) & 0xFFFFE000;  // if this loses a NaN, the small part keeps it
      parts.small.words[i] = __float_as_uint(__uint_as_float(raw.words[i]) - __uint_as_float(parts.large.words[i]));
    }
    return parts;
  }

  static __device__ __forceinline__ void multiply(float (&c)[4], const Operand<4>& a, const Operand<2>& b) {
    Tf32Core::multiply(c, a.small, b.large);
    Tf32Core::multiply(c, a.large, b.small);
    Tf32Core::multiply(c, a.large, b.large);
  }
};

}  // namespace ort_ops::cuda::mma
