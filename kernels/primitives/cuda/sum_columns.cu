// A bias gradient is small enough that a second launch, to add partial sums, would cost as much as the first. So each
// block takes a narrow strip of columns, and all of its rows.
#include "primitives/cuda/sum.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kStripThreads = 1024, kStripWarps = kStripThreads / kWarpSize, kRowsAtOnce = 8;
constexpr int kMostPacksLog2 = 3;

template <class T>
__global__ void __launch_bounds__(kStripThreads)
    sum_strips(const T* values, int rows, int columns, int packs_log2, Sums<T> sums) {
  using A = Wide<T>;
  constexpr int kSize = kPackSize<T>;
  __shared__ A by_warp[kStripWarps][(kSize << kMostPacksLog2) + 1];
  const int width = kSize << packs_log2, first_column = blockIdx.x * width, step = kStripThreads >> packs_log2;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int column = first_column + threadIdx.x * kSize % width;

  A totals[kSize] = {};
#pragma unroll 1
  for (int row = threadIdx.x >> packs_log2; row < rows && column < columns; row += kRowsAtOnce * step) {
    Pack<T> packs[kRowsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (row + i * step < rows) packs[i] = Pack<T>::load(values + (row + i * step) * columns + column);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) totals[j] += widen(packs[i].get(j));
    }
  }
  for (int distance = kWarpSize / 2; distance >> packs_log2; distance /= 2) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) totals[j] += __shfl_xor_sync(kAllLanes, totals[j], distance);
  }
  if (lane >> packs_log2 == 0) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) by_warp[warp][lane * kSize + j] = totals[j];
  }
  __syncthreads();
  for (int place = warp; place < width && first_column + place < columns; place += kStripWarps) {
    A total = by_warp[lane][place];
    for (int distance = kWarpSize / 2; distance; distance /= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
    if (lane == 0) sums.set(first_column + place, total);
  }
}

}  // namespace
}  // namespace cuda

template <class T>
void sum(Cuda& call, const Layout& layout, Identity math, Sums<T> sums, Outputs<T, 0> outputs, Dense<T> values) {
  using namespace cuda;
  constexpr int64_t kFewestRows = 128, kMostRows = 8192, kMostBytes = 64 << 20;
  const bool suits = layout.outer == 1 && layout.post == 1 && layout.pre >= kFewestRows && layout.pre <= kMostRows &&
                     layout.n % kPackSize<T> == 0 && is_aligned(values.data) &&
                     layout.large_size() * int64_t{sizeof(T)} <= kMostBytes;
  if (!suits) return sum_terms(call, layout, math, sums, outputs, values);
  // Strips of 64 bytes were fastest, unless a processor then gets more than one.
  const int packs = layout.n / kPackSize<T>;
  const int packs_log2 = ceil_div(packs, 4) > Cuda::processors() ? kMostPacksLog2 : 2;
  call.launch(sum_strips<T>, ceil_div(packs, 1 << packs_log2), kStripThreads, values.data, layout.pre, layout.n,
              packs_log2, sums);
}

#define INSTANTIATE(T) template void sum(Cuda&, const Layout&, Identity, Sums<T>, Outputs<T, 0>, Dense<T>);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
