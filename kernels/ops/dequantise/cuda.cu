#include "ops/dequantise/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/divisor.cuh"
#include "primitives/cuda/formula.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops {
namespace cuda {
namespace {

// Each thread makes kSize numbers of one block. `per_row` and `per_block` count such runs.
template <class T, int kSize, int kBits>
__global__ void __launch_bounds__(kThreads)
    dequantise_kernel(QuantisedMatrix<Wide<T>> matrix, int64_t runs, Divisor<int64_t> per_row,
                      Divisor<int64_t> per_block, T* out) {
  const int64_t run = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (run >= runs) return;
  int64_t row = run, block = per_row.split(row);
  const int64_t first = per_block.split(block) * kSize;
  const uint8_t* bytes = matrix.levels_of(row, block) + first * kBits / 8;
  const int skipped = kSize * kBits < 8 ? first % (8 / kBits) : 0;
  const Wide<T> zero = matrix.zero(row, block), scale = matrix.scale(row, block);
  Wide<T> values[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = (Wide<T>(field_of(bytes, skipped + i, kBits)) - zero) * scale;
  if constexpr (kSize == 1) {
    out[run] = narrow<T>(values[0]);
  } else {
    Pack<T>::rounded(values).store(out + run * kSize);
  }
}

template <int kSize, class T>
void launch_in_runs(Cuda& call, const QuantisedMatrix<Wide<T>>& matrix, T* out) {
  const auto kernel = matrix.bits == 2   ? dequantise_kernel<T, kSize, 2>
                      : matrix.bits == 4 ? dequantise_kernel<T, kSize, 4>
                                         : dequantise_kernel<T, kSize, 8>;
  const int64_t runs = matrix.rows * matrix.width / kSize;
  call.launch(kernel, ceil_div(runs, kThreads), kThreads, matrix, runs, matrix.width / kSize, matrix.block_size / kSize,
              out);
}

}  // namespace
}  // namespace cuda

template <class T>
void dequantise(Cuda& call, const QuantisedMatrix<Wide<T>>& matrix, T* out) {
  using namespace cuda;
  const bool is_packed = matrix.width % kPackSize<T> == 0 && matrix.block_size % kPackSize<T> == 0 && is_aligned(out);
  is_packed ? launch_in_runs<kPackSize<T>>(call, matrix, out) : launch_in_runs<1>(call, matrix, out);
}

static const Registration<Cuda, Dequantise> registration;

}  // namespace ort_ops
