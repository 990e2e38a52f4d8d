// Broadcasting and its gradient at any rank, built from a device's loops over one Layout.
#pragma once

#include "primitives/operands.h"

namespace ort_ops {

// `data`, of shape `small`, as an operand of shape `large`. What one layout cannot express is expanded in scratch.
template <class T, class Device>
Broadcast<T> broadcast(Device& call, const T* data, const Shape& small, const Shape& large) {
  const std::vector<Layout> layouts = layouts_between(large, small);
  for (size_t step = layouts.size() - 1; step > 0; --step) {
    const int64_t size = layouts[step].large_size();
    T* expanded = call.template scratch<T>(size);
    map(call, size, Identity{}, Outputs<T, 1>{expanded}, Broadcast<T>{data, layouts[step]});
    data = expanded;
  }
  return {data, layouts[0]};
}

// Like `sum`, from the shape `large`, which is not empty, to `small`.
template <class T, class Device, class Math, int kOutputs, class... Operands>
void sum_to_shape(Device& call, const Shape& large, const Shape& small, Math math, T* result,
                  Outputs<T, kOutputs> outputs, Operands... operands) {
  const std::vector<Layout> layouts = layouts_between(large, small);
  const auto destination = [&](size_t step) {
    if (step + 1 == layouts.size()) return Sums<T>{result};
    return Sums<T>{nullptr, call.template scratch<Wide<T>>(layouts[step].small_size())};
  };
  Sums<T> sums = destination(0);
  sum(call, layouts[0], math, sums, outputs, operands...);
  for (size_t step = 1; step < layouts.size(); ++step) {
    const Wide<T>* parts = sums.wide;
    sums = destination(step);
    add_parts(call, layouts[step], parts, sums);
  }
}

}  // namespace ort_ops
