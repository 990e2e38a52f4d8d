// Each device defines `evaluate(call, pass)`, which gets at least one element.
#pragma once

#include "plugin/call.h"
#include "primitives/dropout_mask.h"

namespace ort_ops {

template <class T>
struct DropoutPass {
  DropoutSeed seed;
  int64_t size;
  const T* x;
  const int64_t* step;
  const double* ratio;
  T* y;

  ORT_OPS_HOST_DEVICE DropoutMask<Wide<T>> mask() const { return DropoutMask<Wide<T>>::at_step(seed, *step, *ratio); }
};

struct SeededDropout {
  static Signature signature() {
    return {kInternalDomain, "SeededDropout", {{"X"}, {"Step", kInt64}, {"Ratio", kFloat64}}, {{"Y"}}};
  }

  explicit SeededDropout(const Attributes& attributes) : seed(dropout_seed(attributes)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), step = call.input(1), ratio = call.input(2);
    step.require_rank(0);
    ratio.require_rank(0);
    T* y = call.template output<T>(0, x.shape);
    if (x.size() == 0) return;
    evaluate(call, DropoutPass<T>{seed, x.size(), x.data<T>(), step.data<int64_t>(), ratio.data<double>(), y});
  }

  DropoutSeed seed;
};

}  // namespace ort_ops
