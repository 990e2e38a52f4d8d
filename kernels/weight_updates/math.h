// One element's update. Each rule reads its settings from the operator's Scalars, whose first entry is the gate.
#pragma once

#include <cmath>

#include "common/types.h"

namespace ort_ops {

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
    velocity = velocity * momentum + direction;
    weight -= (direction * gradient_share + velocity * velocity_share) * rate;
  }
};

template <class A>
struct AdamRule {
  static constexpr const char* kName = "AdamUpdate";
  static constexpr int kStates = 3, kScalars = 8;
  A scale, rate, decay, shrink, floor, first, second, first_rest, second_rest;

  ORT_OPS_HOST_DEVICE explicit AdamRule(const double* scalars)
      : scale(scalars[1]),
        rate(scalars[2]),
        decay(scalars[3]),
        shrink(scalars[4]),
        floor(scalars[5]),
        first(scalars[6]),
        second(scalars[7]),
        first_rest(1 - scalars[6]),
        second_rest(1 - scalars[7]) {}

  ORT_OPS_HOST_DEVICE void operator()(A (&state)[kStates], A gradient) const {
    auto& [weight, mean, square] = state;
    const A direction = gradient * scale + weight * decay;
    mean = mean * first + direction * first_rest;
    square = square * second + direction * second_rest * direction;
    weight = weight * shrink - mean / (std::sqrt(square) + floor) * rate;
  }
};

}  // namespace ort_ops
