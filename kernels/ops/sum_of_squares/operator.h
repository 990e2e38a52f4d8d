#pragma once

#include "plugin/call.h"

namespace ort_ops {

template <class T>
struct Squared {
  const T* values;
  double* sum;
  int64_t size;
};

// Each device defines `sum_squares(call, tensors)`. It works in float64, where no float32's square overflows.
struct SumOfSquares {
  static Signature signature() { return {kInternalDomain, "SumOfSquares", {{"X"}}, {{"Sum", kFloat64}}, true}; }

  template <class T, class Device>
  void run(Device& call) const {
    std::vector<Squared<T>> tensors;
    for (size_t index = 0; index < call.repetitions(); ++index) {
      const Tensor x = call.input(index);
      if (double* sum = call.template output<double>(index, {1})) tensors.push_back({x.data<T>(), sum, x.size()});
    }
    sum_squares(call, tensors);
  }
};

}  // namespace ort_ops
