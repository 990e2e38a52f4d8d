#pragma once

#include "primitives/operands.h"

namespace ort_ops {

struct Product {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A a, A b) const {
    return {a * b};
  }
};

// Gives the gradient of `full`, and the term that sums to the gradient of `other`.
struct ProductBackward {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 2> operator()(A d_out, A full, A other) const {
    return {d_out * other, d_out * full};
  }
};

}  // namespace ort_ops
