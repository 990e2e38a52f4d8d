#pragma once

#include "primitives/exponential.h"

namespace ort_ops {

// Of some scores: their maximum, which is never below kLowest, and the sum of exp(score - maximum).
template <class A>
struct PowerSum {
  A maximum, sum;

  ORT_OPS_HOST_DEVICE static PowerSum none() { return {kLowest<A>, 0}; }

  ORT_OPS_HOST_DEVICE PowerSum with(PowerSum other) const {
    const bool leads = maximum >= other.maximum;
    const PowerSum high = leads ? *this : other, low = leads ? other : *this;
    return {high.maximum, high.sum + low.sum * exp_nonpositive(low.maximum - high.maximum)};
  }
};

}  // namespace ort_ops
