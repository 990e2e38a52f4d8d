#pragma once

#include <algorithm>

#include "primitives/batched_product.h"
#include "primitives/cuda/cublas_lt.cuh"

namespace ort_ops {

template <class T, class Out>
void multiply_batch(Cuda& call, const BatchedProduct<T, Out>& job) {
  constexpr int64_t kMostProducts = 65528;  // in one launch
  if (std::max({job.rows, job.columns, job.depth}) > INT32_MAX) {
    fail("On CUDA, a matrix needs fewer than 2^31 rows and columns. Use a smaller batch.");
  }
  for (int64_t first = 0; first < job.count; first += kMostProducts) {
    const cuda::lt::ProductForm form{job.rows,
                                     job.columns,
                                     job.depth,
                                     job.left_stride(),
                                     job.right_stride(),
                                     job.columns,
                                     kElementType<T>,
                                     kElementType<Out>,
                                     job.left.transposed,
                                     job.right.transposed,
                                     job.tf32,
                                     lesser(kMostProducts, job.count - first),
                                     job.left.step,
                                     job.right.step};
    Out* out = job.out + first * job.rows * job.columns;
    const cuda::lt::ProductData data{job.left.data + first * job.left.step, job.right.data + first * job.right.step,
                                     out, job.adds ? out : nullptr, nullptr};
    if (!cuda::lt::try_to_multiply(call, form, data)) {
      fail("cuBLASLt cannot multiply %s on this GPU. Use another type.", describe(kElementType<T>).c_str());
    }
  }
}

}  // namespace ort_ops
