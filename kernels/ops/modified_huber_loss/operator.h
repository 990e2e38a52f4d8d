#pragma once

#include <cinttypes>

#include "ops/modified_huber_loss/math.h"
#include "plugin/call.h"

namespace ort_ops {

template <class Label>
void fail_on_first_bad_label(const Label* labels, int64_t size) {
  for (int64_t index = 0; index < size; ++index) {
    double label = widen(labels[index]);
    if (BinaryLabels::accepts(label)) continue;
    if constexpr (std::is_integral_v<Label>) label = static_cast<double>(labels[index]);
    fail("Y[%" PRId64 "] is %g, but labels must be 0 or 1.%s", index, label != label ? not_a_number<double>() : label,
         label == -1 ? " Convert labels of -1 and 1 with (Y + 1) / 2." : "");
  }
}

// Maps over the labels and the other operands. A bad label fails on the CPU, and gives NaN on CUDA.
template <class T, class Device, class Math, int kOutputs, class... Operands>
void map_with_labels(Device& call, const Tensor& y, Math math, Outputs<T, kOutputs> outputs, Operands... operands) {
  if (y.size() == 0) return;
  const auto run = [&](auto labels) {
    if (!map(call, y.size(), math, outputs, labels, operands...)) fail_on_first_bad_label(labels.data, y.size());
  };
  if (y.type == ElementType::kInt64) {
    run(Dense<int64_t>{y.data<int64_t>()});
  } else {
    run(Dense<T>{y.data<T>()});
  }
}

struct ModifiedHuberLoss {
  static Signature signature() {
    return {
        kPublicDomain, "ModifiedHuberLoss", {{"X"}, {"Y", kFloatOrInt64}}, {{"Out"}, {"IntermediateVal", kOptional}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), y = call.input(1);
    y.require_shape_of(x);
    const Outputs<T, 2> outputs{call.template output<T>(0, x.shape), call.template output<T>(1, x.shape)};
    map_with_labels(call, y, ModifiedHuberForward{}, outputs, Dense<T>{x.data<T>()});
  }
};

struct ModifiedHuberLossGrad {
  static Signature signature() {
    return {kInternalDomain, "ModifiedHuberLossGrad", {{"dOut"}, {"X"}, {"Y", kFloatOrInt64}}, {{"dX"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0), x = call.input(1), y = call.input(2);
    y.require_shape_of(x);
    d_out.require_shape_of(x);
    const Outputs<T, 1> outputs{call.template output<T>(0, x.shape)};
    map_with_labels(call, y, ModifiedHuberBackward{}, outputs, Dense<T>{x.data<T>()}, Dense<T>{d_out.data<T>()});
  }
};

}  // namespace ort_ops
