// Chooses tile shapes and launches the tensor-core kernels.
#pragma once

#include "ops/attention/forward.cuh"
#include "ops/attention/key_gradient.cuh"
#include "ops/attention/tiled.cuh"

namespace ort_ops::attention {

// For heads padded to kSize. None needs more than the 99 kB of shared memory that every GPU since Ampere allows.
template <class Core, int kSize>
struct Tilings {
  static constexpr int kBytes = kSize * sizeof(typename Core::Element);
  static constexpr int kStrips = kSize == 32 && !Core::kExact ? 2 : 1, kWarps = kBytes > 256 ? 2 : 4;
  static constexpr int kStep = kBytes > 256 ? 16 : 32;
  static constexpr int kBlocks = kSize == 128 || (kSize == 64 && Core::kExact) ? 2 : 3;
  static constexpr bool kHeld = kBytes <= 128 && kStrips == 1 && !Core::kExact;
  using Out =
      Tiling<Core, kSize, kStrips, kWarps, kHeld ? 64 : kStep, kBytes <= 256 && !Core::kExact, kBlocks + (kSize == 64)>;
  using Gradient = Tiling<Core, kSize, kStrips, kWarps, kStep, kHeld, kBlocks>;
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

template <class T>
bool suits_tiles(const Problem<T>& p) {
  const bool is_dense = !p.mask.bias || p.mask.row_size == p.keys();
  const int64_t rows = p.batch * p.heads * (greater(p.queries(), p.keys()) + 128);
  return is_dense && p.scale > 0 && are_chunked(p.q, p.k, p.v) && greater(p.q.size, p.v.size) <= 128 &&
         rows < INT32_MAX;
}

template <class Core, class Launch>
bool with_tilings(int64_t size, const Launch& launch) {
  if (size <= 32) return launch(Tilings<Core, 32>{});
  return size <= 64 ? launch(Tilings<Core, 64>{}) : launch(Tilings<Core, 128>{});
}

constexpr int kMostSharedBytes = 98 * 1024;

template <class L>
bool launch_forward(Cuda& call, const Forward<typename L::T>& p) {
  static_assert(kForwardBytes<L> <= kMostSharedBytes);
  if (!has_tensor_cores(attend_tiles<L>)) return false;
  const Grid grid = QueryBlock<L>::grid(p);
  call.launch_with_shared(attend_tiles<L>, grid.blocks(), L::kThreads, kForwardBytes<L>, p, grid);
  return true;
}

template <class L>
bool launch_backward(Cuda& call, const Backward<typename L::T>& p) {
  static_assert(kQueryGradientBytes<L> <= kMostSharedBytes && sizeof(KeyBlockMemory<L>) <= kMostSharedBytes);
  if (!has_tensor_cores(query_gradient_tiles<L>)) return false;
  const Grid queries = QueryBlock<L>::grid(p), keys = key_grid<L>(p);
  const int64_t rows = queries.blocks() * L::kRows;
  const RowNotes notes{call.scratch<RowNumbers>(rows), call.scratch<RowSpan>(rows), queries.tiles * L::kRows};
  call.launch_with_shared(query_gradient_tiles<L>, queries.blocks(), L::kThreads, kQueryGradientBytes<L>, p, queries,
                          notes);
  if (!p.d_k.data && !p.d_v.data) return true;
  call.launch_with_shared(key_gradient_tiles<L>, keys.blocks(), L::kThreads, sizeof(KeyBlockMemory<L>), p, keys, notes);
  return true;
}

template <class Core>
bool Tiled<Core>::forward(Cuda& call, const Forward<typename Core::Element>& p) {
  if (!suits_tiles(p) || !are_chunked(p.out)) return false;
  const auto launch = [&](auto tilings) { return launch_forward<typename decltype(tilings)::Out>(call, p); };
  return with_tilings<Core>(greater(p.q.size, p.v.size), launch);
}

template <class Core>
bool Tiled<Core>::backward(Cuda& call, const Backward<typename Core::Element>& p) {
  if (!suits_tiles(p) || !are_chunked(p.d_out, p.out, p.d_q, p.d_k, p.d_v)) return false;
  const auto launch = [&](auto tilings) { return launch_backward<typename decltype(tilings)::Gradient>(call, p); };
  return with_tilings<Core>(greater(p.q.size, p.v.size), launch);
}

}  // namespace ort_ops::attention
