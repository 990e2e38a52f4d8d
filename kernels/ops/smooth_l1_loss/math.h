#pragma once

#include <cmath>

#include "primitives/operands.h"

namespace ort_ops {

template <class A>
class SmoothL1 {
 public:
  explicit SmoothL1(double sigma) : sigma_(static_cast<A>(sigma)), knee_(static_cast<A>(1 / (sigma * sigma))) {}

  // Sigma is never squared here: that could overflow where the result does not.
  ORT_OPS_HOST_DEVICE A value(A diff) const {
    const A scaled = sigma_ * diff, distance = std::fabs(diff);
    return distance < knee_ ? A(0.5) * scaled * scaled : distance - A(0.5) * knee_;
  }

  ORT_OPS_HOST_DEVICE A slope(A diff) const {
    const A sign = diff > 0 ? A(1) : diff < 0 ? A(-1) : diff;  // keeps 0 and NaN
    return std::fabs(diff) < knee_ ? sigma_ * (sigma_ * diff) : sign;
  }

 private:
  A sigma_, knee_;
};

// Gives Diff and the term of the row's sum.
template <class A>
struct SmoothL1Forward {
  SmoothL1<A> curve;

  ORT_OPS_HOST_DEVICE Results<A, 2> operator()(A x, A y, A inside, A outside) const {
    const A diff = inside * (x - y);
    return {diff, outside * curve.value(diff)};
  }
};

// Gives dX and dY.
template <class A>
struct SmoothL1Backward {
  SmoothL1<A> curve;

  ORT_OPS_HOST_DEVICE Results<A, 2> operator()(A x, A y, A inside, A outside, A d_out) const {
    const A dx = d_out * outside * curve.slope(inside * (x - y)) * inside;
    return {dx, -dx};
  }
};

}  // namespace ort_ops
