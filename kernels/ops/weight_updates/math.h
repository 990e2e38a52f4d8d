// One element's update. Each rule reads its settings from the operator's Scalars, whose first entry is the gate.
#pragma once

#include <cmath>

#include "plugin/types.h"

namespace ort_ops {

// Without gradients, as in an unused row of an embedding, a moment decays until it is subnormal, and rounding then
// holds it there for good. CPUs take many times as long over such numbers.
template <class A>
ORT_OPS_HOST_DEVICE A unless_faded(A moment, bool is_idle) {
  constexpr A kLeastNormal = sizeof(A) == 4 ? 0x1p-126 : 0x1p-1022;
  return is_idle & (std::fabs(moment) < kLeastNormal) ? 0 : moment;
}

template <class A>
struct SgdRule {
  static constexpr const char* kName = "SgdUpdate";
  static constexpr int kStates = 1, kScalars = 4;
  A scale, rate, decay;

  ORT_OPS_HOST_DEVICE explicit SgdRule(const double* scalars)
      : scale(scalars[1]), rate(scalars[2]), decay(scalars[3]) {}

  ORT_OPS_HOST_DEVICE void operator()(A (&state)[kStates], A gradient) const {
    state[0] -= (gradient * scale + state[0] * decay) * rate;
  }
};

template <class A>
struct MomentumRule {
  static constexpr const char* kName = "MomentumUpdate";
  static constexpr int kStates = 2, kScalars = 7;
  A scale, rate, decay, momentum, gradient_share, velocity_share;

  ORT_OPS_HOST_DEVICE explicit MomentumRule(const double* scalars)
      : scale(scalars[1]),
        rate(scalars[2]),
        decay(scalars[3]),
        momentum(scalars[4]),
        gradient_share(scalars[5]),
        velocity_share(scalars[6]) {}

  ORT_OPS_HOST_DEVICE void operator()(A (&state)[kStates], A gradient) const {
    auto& [weight, velocity] = state;
    const A direction = gradient * scale + weight * decay;
    velocity = unless_faded(velocity, direction == 0) * momentum + direction;
    weight -= (direction * gradient_share + velocity * velocity_share) * rate;
  }
};

template <class A>
struct AdamRule {
  static constexpr const char* kName = "AdamUpdate";
  static constexpr int kStates = 3, kScalars = 8;
  A scale, rate, decay, shrink, eps, beta1, beta2, one_minus_beta1, one_minus_beta2;

  ORT_OPS_HOST_DEVICE explicit AdamRule(const double* scalars)
      : scale(scalars[1]),
        rate(scalars[2]),
        decay(scalars[3]),
        shrink(scalars[4]),
        eps(scalars[5]),
        beta1(scalars[6]),
        beta2(scalars[7]),
        one_minus_beta1(1 - scalars[6]),
        one_minus_beta2(1 - scalars[7]) {}

  ORT_OPS_HOST_DEVICE void operator()(A (&state)[kStates], A gradient) const {
    auto& [weight, mean, square] = state;
    const A direction = gradient * scale + weight * decay;
    mean = unless_faded(mean, direction == 0) * beta1 + direction * one_minus_beta1;
    square = unless_faded(square, (direction == 0) & (mean == 0)) * beta2 + direction * one_minus_beta2 * direction;
    weight = weight * shrink - mean / (std::sqrt(square) + eps) * rate;
  }
};

}  // namespace ort_ops
