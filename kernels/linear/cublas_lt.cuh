// Matrix products by cuBLASLt.
#pragma once

#include "common/cuda/device.cuh"

namespace ort_ops::cuda {

// out = left times right + addend + bias, all row-major. It is the key under which an algorithm is remembered.
struct ProductForm {
  int64_t rows, columns, depth;
  int64_t left_stride, right_stride, out_stride;
  ElementType type, out_type;
  bool left_transposed, right_transposed, tf32;
};

struct ProductData {
  const void *left, *right;
  void* out;
  const void *addend, *bias;  // of the type of `out`; the addend has its layout, and may be it
};

// Returns false, having done nothing, if cuBLASLt has no algorithm.
bool try_to_multiply(Cuda& call, const ProductForm& form, const ProductData& data);

}  // namespace ort_ops::cuda
