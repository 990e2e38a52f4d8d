// Each function gives its value from x, and its gradient from x and dY.
#pragma once

#include "primitives/exponential.h"
#include "primitives/operands.h"

namespace ort_ops {

struct Relu {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A x) const {
    return {x <= 0 ? 0 : x};
  }

  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A x, A d_y) const {
    return {x <= 0 ? 0 : d_y};
  }
};

struct Gelu {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A x) const {
    return {x * normal_distribution(x, exp_nonpositive(x * x * A(-0.5)))};
  }

  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A x, A d_y) const {
    const A bell = exp_nonpositive(x * x * A(-0.5));
    return {d_y * (normal_distribution(x, bell) + x * bell * A(0.39894228040143268))};
  }
};

// x * sigmoid(linear * x + cubic * x^3), which covers SiLU and GELU's approximation, as 1 + tanh(u) is 2 sigmoid(2 u).
template <class A>
struct SigmoidGated {
  A linear, cubic;

  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A x) const {
    const A argument = (cubic * x * x + linear) * x, small = exp_nonpositive(-std::fabs(argument));
    return {x * (argument < 0 ? small : 1) * reciprocal(1 + small)};
  }

  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A x, A d_y) const {
    const A curve = cubic * x * x, argument = (curve + linear) * x;
    const A small = exp_nonpositive(-std::fabs(argument)), inverse = reciprocal(1 + small);
    return {d_y * inverse * ((argument < 0 ? small : 1) + small * inverse * x * (3 * curve + linear))};
  }
};

}  // namespace ort_ops
