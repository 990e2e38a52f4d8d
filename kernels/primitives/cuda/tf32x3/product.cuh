// Float32 matrix products on Hopper's tensor cores, which cuBLAS and cuDNN use only if they may round the operands.
//
// 3xTF32: each operand is split into a large and a small TF32 part, and three products of the parts are added. The
// cores round their sums towards zero, an error that would grow with the depth. So they sum only 32 terms at a time,
// and ordinary additions do the rest. An infinite operand gives NaN, as its small part is NaN.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/cuda/divisor.cuh"
#include "primitives/windows.h"

namespace ort_ops::cuda::tf32x3 {

// A matrix with a row for each window over channels-last images. Its columns are [taps down, taps across, channels].
struct Patches {
  const float* data;
  Windows windows;
  int channels, pitch;  // pixels are `pitch` elements apart

  static Patches of_matrix(const float* data, int rows, int columns, int stride) {
    const Slide point{1, 1, 1, 1, 1, 0, 0};
    return {data, {rows, point, point}, columns, stride};
  }
};

// Where a matrix's elements lie. Its rows count through three nested axes.
struct Places {
  Divisor<int> middle, inner;  // their sizes
  int64_t outer_step, middle_step, inner_step, column_step;

  static Places of_matrix(int64_t row_step, int64_t column_step) { return {1, 1, row_step, 0, 0, column_step}; }

  __device__ int64_t of_row(int row) const {
    const int64_t last = inner.split(row), second = middle.split(row);
    return row * outer_step + second * middle_step + last * inner_step;
  }
};

struct Target {
  float* data;
  Places places;
  const float* addend = nullptr;  // has the same places, and may be `data`
  const float* bias = nullptr;
  bool bias_by_row = false;
};

// The right factor is copied first, so it should be the smaller one.
struct Product {
  int64_t rows, columns, depth;
  Patches left;
  bool left_transposed;
  const float* right;
  Places right_places;
  Target out;
};

// Whether this GPU and the left factor's layout allow it, and the sizes make it faster than the libraries' float32.
bool suits(const Product& product);

// Needs all that `suits` checks, but for the sizes, which only have to be positive.
void multiply(Cuda& call, const Product& product);

}  // namespace ort_ops::cuda::tf32x3
