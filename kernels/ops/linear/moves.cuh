// Small kernels that prepare matrices for cuBLASLt.
#pragma once

#include "ops/linear/operator.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/formula.cuh"

namespace ort_ops::cuda {

template <class T>
__global__ void fill_kernel(T* out, int64_t size, Divisor<int64_t> columns, int64_t stride, Matrix<T> addend,
                            const T* bias) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= size) return;
  int64_t row = index;
  const int64_t column = columns.split(row);
  const Wide<T> value = addend.data ? widen(*addend.at(row, column)) : 0;
  out[row * stride + column] = narrow<T>(bias ? value + widen(bias[column]) : value);
}

// Sets [rows, columns] of `out` to the addend plus the bias, either of which may be null.
template <class T>
void fill(Cuda& call, T* out, int64_t rows, int64_t columns, int64_t stride, Matrix<T> addend = {},
          const T* bias = nullptr) {
  call.launch(fill_kernel<T>, ceil_div(rows * columns, kThreads), kThreads, out, rows * columns, columns, stride,
              addend, bias);
}

constexpr int kTransposeTile = 64;

// All sizes are multiples of 4, and both matrices are aligned.
static __global__ void __launch_bounds__(kThreads)
    transpose_kernel(const float* from, int rows, int columns, int64_t stride, float* to) {
  constexpr int kQuads = kTransposeTile / 4, kStep = kThreads / kQuads;
  __shared__ float tile[kTransposeTile][kTransposeTile + 1];
  const int across = ceil_div(columns, kTransposeTile), x = threadIdx.x % kQuads * 4;
  const int64_t row = blockIdx.x / across * kTransposeTile, column = blockIdx.x % across * kTransposeTile;
  float4 quads[kTransposeTile / kStep] = {};
#pragma unroll
  for (int i = 0; i < kTransposeTile / kStep; ++i) {
    const int y = i * kStep + threadIdx.x / kQuads;
    if (row + y < rows && column + x < columns)
      quads[i] = *reinterpret_cast<const float4*>(from + (row + y) * stride + column + x);
  }
#pragma unroll
  for (int i = 0; i < kTransposeTile / kStep; ++i) {
    float* place = &tile[i * kStep + threadIdx.x / kQuads][x];
    place[0] = quads[i].x, place[1] = quads[i].y, place[2] = quads[i].z, place[3] = quads[i].w;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTransposeTile / kStep; ++i) {
    const int y = i * kStep + threadIdx.x / kQuads;
    if (column + y >= columns || row + x >= rows) continue;
    *reinterpret_cast<float4*>(to + (column + y) * rows + row + x) =
        make_float4(tile[x][y], tile[x + 1][y], tile[x + 2][y], tile[x + 3][y]);
  }
}

// The same matrix, stored the other way round in scratch memory. `rows` and `columns` are as it is stored now.
inline Matrix<float> turned(Cuda& call, const Matrix<float>& matrix, int64_t rows, int64_t columns) {
  float* copy = call.scratch<float>(rows * columns);
  call.launch(transpose_kernel, ceil_div(rows, kTransposeTile) * ceil_div(columns, kTransposeTile), kThreads,
              matrix.data, rows, columns, matrix.stride, copy);
  return {copy, rows, !matrix.transposed};
}

}  // namespace ort_ops::cuda
