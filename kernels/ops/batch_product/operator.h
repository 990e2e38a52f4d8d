#pragma once

#include <algorithm>

#include "plugin/call.h"
#include "primitives/batched_product.h"

namespace ort_ops {

struct BatchProduct {
  static Signature signature() { return {kInternalDomain, "BatchProduct", {{"A"}, {"B"}}, {{"Y"}}}; }

  explicit BatchProduct(const Attributes& attributes)
      : transposed_a(attributes.integer("transposed_a", 0)),
        transposed_b(attributes.integer("transposed_b", 0)),
        tf32(attributes.integer("tf32", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor a = call.input(0), b = call.input(1);
    a.require_rank_at_least(2);
    const size_t rank = a.shape.size();
    b.require_rank(rank);
    const int64_t rows = a.shape[rank - 2 + transposed_a], depth = a.shape[rank - 1 - transposed_a];
    const int64_t columns = b.shape[rank - 1 - transposed_b];
    Shape shape = a.shape;
    shape[rank - 2 + transposed_b] = depth, shape[rank - 1 - transposed_b] = columns;
    b.require_shape(shape, "a factor");
    shape[rank - 2] = rows, shape[rank - 1] = columns;
    T* y = call.template output<T>(0, shape);
    if (a.size() == 0 || b.size() == 0) return call.fill_zeros(y, element_count(shape));
    const Matrices<T> left{a.data<T>(), rows * depth, transposed_a}, right{b.data<T>(), depth * columns, transposed_b};
    multiply_batch(call, BatchedProduct<T, T>{a.size() / left.step, rows, columns, depth, left, right, y, false, tf32});
  }

  bool transposed_a, transposed_b, tf32;
};

}  // namespace ort_ops
