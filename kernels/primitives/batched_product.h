// Many matrix products of one size.
#pragma once

#include "plugin/types.h"

namespace ort_ops {

// Each matrix is dense, and the next lies `step` elements on. If `transposed`, its stored rows are the factor's
// columns.
template <class T>
struct Matrices {
  const T* data;
  int64_t step;
  bool transposed;
};

// Each device defines `multiply_batch(call, product)`, for sizes that are not 0. Out is T, or what that computes in.
template <class T, class Out>
struct BatchedProduct {
  int64_t count, rows, columns, depth;
  Matrices<T> left, right;
  Out* out;
  bool adds;  // to what `out` holds
  bool tf32;

  int64_t left_stride() const { return left.transposed ? rows : depth; }
  int64_t right_stride() const { return right.transposed ? depth : columns; }
};

}  // namespace ort_ops
