#pragma once

#include <cinttypes>

#include "ops/weight_updates/math.h"
#include "plugin/call.h"

namespace ort_ops {

// One weight and what the optimiser keeps for it. `after` may be the same memory as `before`.
template <class T, int kStates>
struct Updated {
  const T* before[kStates];
  T* after[kStates];
  const T* gradient;
  const double* scalars;
  int64_t size;
};

template <class Rule, class T>
struct Updates : std::vector<Updated<T, Rule::kStates>> {};

// Each device defines `update_all(call, updates)`.
template <template <class> class Rule>
struct WeightUpdate {
  static constexpr int kStates = Rule<float>::kStates, kScalars = Rule<float>::kScalars;

  static Signature signature() {
    const Parameter before[] = {{"Weight"}, {kStates == 2 ? "Velocity" : "Mean"}, {"Square"}};
    const Parameter after[] = {{"NextWeight"}, {kStates == 2 ? "NextVelocity" : "NextMean"}, {"NextSquare"}};
    Signature signature{
        kInternalDomain, Rule<float>::kName, {before, before + kStates}, {after, after + kStates}, true};
    signature.inputs.push_back({"Gradient"});
    signature.inputs.push_back({"Scalars", kFloat64});
    return signature;
  }

  template <class T, class Device>
  void run(Device& call) const {
    Updates<Rule<Wide<T>>, T> tensors;
    for (size_t index = 0; index < call.repetitions(); ++index) {
      const size_t first = index * (kStates + 2);
      const Tensor weight = call.input(first), gradient = call.input(first + kStates);
      const Tensor scalars = call.input(first + kStates + 1);
      Updated<T, kStates> tensor{{}, {}, gradient.data<T>(), scalars.data<double>(), weight.size()};
      for (int state = 0; state < kStates; ++state) {
        const Tensor before = call.input(first + state);
        before.require_shape_of(weight);
        tensor.before[state] = before.data<T>();
        tensor.after[state] = call.template output<T>(index * kStates + state, weight.shape);
        if (!tensor.after[state]) tensor.after[state] = call.template scratch<T>(tensor.size);
      }
      gradient.require_shape_of(weight);
      scalars.require_rank(1);
      if (scalars.rows() != kScalars) fail("Scalars has %" PRId64 " entries, but needs %d.", scalars.rows(), kScalars);
      if (tensor.size > 0) tensors.push_back(tensor);
    }
    update_all(call, tensors);
  }
};

}  // namespace ort_ops
