#pragma once

#include "primitives/operands.h"

namespace ort_ops {

struct BinaryLabels {
  // The CPU's map reports whether this held for every element.
  template <class A, class... Rest>
  ORT_OPS_HOST_DEVICE static bool accepts(A label, Rest...) {
    return (label == 0) | (label == 1);
  }

  template <class A>
  ORT_OPS_HOST_DEVICE static A sign(A label) {
    return accepts(label) ? 2 * label - 1 : not_a_number<A>();
  }
};

// Gives Out and IntermediateVal. Here and below the middle piece comes last, so that NaN lands in it.
struct ModifiedHuberForward : BinaryLabels {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 2> operator()(A label, A x) const {
    const A v = x * sign(label);
    return {v < -1 ? -4 * v : v >= 1 ? A(0) : (1 - v) * (1 - v), v};
  }
};

// Gives dX.
struct ModifiedHuberBackward : BinaryLabels {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A label, A x, A d_out) const {
    const A v = x * sign(label);
    return {d_out * sign(label) * (v < -1 ? A(-4) : v >= 1 ? A(0) : -2 * (1 - v))};
  }
};

}  // namespace ort_ops
