// Chooses tile shapes and launches the tensor-core kernels.
#pragma once

#include "attention/backward.cuh"
#include "attention/forward.cuh"
#include "attention/tiled.cuh"

namespace ort_ops::attention {

// For heads padded to kSize. None needs more than the 99 kB of shared memory that every GPU since Ampere allows.
template <class Core, int kSize>
struct Tilings {
  static constexpr int kBytes = kSize * sizeof(typename Core::Element);
  static constexpr int kWarps = kBytes > 256 ? 2 : 4, kStep = kBytes > 256 ? 16 : kBytes > 128 ? 32 : 64;
  static constexpr bool kHeld = kBytes <= 128 && !Core::kExact;
  using Out = Tiling<Core, kSize, 1, kWarps, kStep, kHeld, 2>;
  using Queries = Tiling<Core, kSize, 1, kWarps, lesser(kStep, 32), kHeld, 2>;
  using Keys = Tiling<Core, kSize, 1, kWarps, lesser(kStep, 32), kHeld, 2>;
};

// Whether the code that this GPU runs was compiled for Ampere or newer.
template <class Kernel>
bool has_tensor_cores(Kernel kernel) {
  cudaFuncAttributes attributes;
  Cuda::check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 80;
}

// Whether the rows are whole, aligned chunks of 16 bytes, and an int can count them.
template <class... T>
bool are_chunked(const Heads<T>&... heads) {
  return ((reinterpret_cast<uintptr_t>(heads.data) % 16 == 0 && heads.size * sizeof(T) % 16 == 0 && heads.size > 0 &&
           heads.length > 0 && greater(heads.length, heads.stride) < (1 << 24)) &&
          ...);
}

template <class Core, class Launch>
bool with_tilings(const Problem<typename Core::Element>& p, const Launch& launch) {
  const int64_t size = greater(p.q.size, p.v.size);
  const bool is_dense = !p.mask.bias || p.mask.row_size == p.keys();
  if (size > 128 || !is_dense || !(p.scale > 0) || !are_chunked(p.q, p.k, p.v)) return false;
  return size <= 32   ? launch(Tilings<Core, 32>{})
         : size <= 64 ? launch(Tilings<Core, 64>{})
                      : launch(Tilings<Core, 128>{});
}

template <class Core>
bool Tiled<Core>::forward(Cuda& call, const Forward<typename Core::Element>& p) {
  return are_chunked(p.out) && with_tilings<Core>(p, [&](auto tilings) {
           using L = typename decltype(tilings)::Out;
           static_assert(kForwardBytes<L> <= 99 * 1024);
           if (!has_tensor_cores(attend_tiles<L>)) return false;
           call.launch_with_shared(attend_tiles<L>, QueryBlock<L>::count(p), L::kThreads, kForwardBytes<L>, p);
           return true;
         });
}

template <class Core>
bool Tiled<Core>::backward(Cuda& call, const Backward<typename Core::Element>& p) {
  return are_chunked(p.d_out, p.out, p.d_q, p.d_k, p.d_v) && with_tilings<Core>(p, [&](auto tilings) {
           using Q = typename decltype(tilings)::Queries;
           using K = typename decltype(tilings)::Keys;
           static_assert(Q::kRows % K::kStep == 0 &&
                         greater(sizeof(KeyBlockMemory<K>), size_t{kQueryGradientBytes<Q>}) <= 99 * 1024);
           if (!has_tensor_cores(query_gradient_tiles<Q>)) return false;
           const int per_head = ceil_div(p.queries(), Q::kRows) * Q::kRows;
           const int64_t rows = p.batch * p.heads * per_head;
           const RowNotes notes{call.scratch<RowNumbers>(rows), call.scratch<RowSpan>(rows), per_head};
           call.launch_with_shared(query_gradient_tiles<Q>, QueryBlock<Q>::count(p), Q::kThreads,
                                   kQueryGradientBytes<Q>, p, notes);
           if (p.d_k.data || p.d_v.data) {
             const int64_t blocks = p.batch * p.kv_heads() * ceil_div(p.keys(), K::kRows);
             call.launch_with_shared(key_gradient_tiles<K>, blocks, K::kThreads, sizeof(KeyBlockMemory<K>), p, notes);
           }
           return true;
         });
}

}  // namespace ort_ops::attention
