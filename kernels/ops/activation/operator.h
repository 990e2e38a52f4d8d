#pragma once

#include "ops/activation/math.h"
#include "plugin/call.h"

namespace ort_ops {

class ActivationBase {
 public:
  explicit ActivationBase(const Attributes& attributes) : function_(attributes.text("function", "relu")) {
    if (function_ != "relu" && function_ != "gelu" && function_ != "gelu_tanh" && function_ != "silu") {
      fail("function is '%.100s', but must be relu, gelu, gelu_tanh or silu.", function_.c_str());
    }
  }

 protected:
  template <class T, class Device, class... Operands>
  void apply(Device& call, const Tensor& x, Operands... operands) const {
    constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;  // the first is 2 sqrt(2 / pi)
    using Gated = SigmoidGated<Wide<T>>;
    const Outputs<T, 1> outputs{call.template output<T>(0, x.shape)};
    const auto run = [&](auto math) { map(call, x.size(), math, outputs, Dense<T>{x.data<T>()}, operands...); };
    if (x.size() == 0) return;
    if (function_ == "relu") return run(Relu{});
    if (function_ == "gelu") return run(Gelu{});
    run(function_ == "silu" ? Gated{1, 0} : Gated{kLinear, kCubic});
  }

 private:
  std::string function_;
};

struct Activation : ActivationBase {
  using ActivationBase::ActivationBase;

  static Signature signature() { return {kInternalDomain, "Activation", {{"X"}}, {{"Y"}}}; }

  template <class T, class Device>
  void run(Device& call) const {
    apply<T>(call, call.input(0));
  }
};

struct ActivationGrad : ActivationBase {
  using ActivationBase::ActivationBase;

  static Signature signature() { return {kInternalDomain, "ActivationGrad", {{"dY"}, {"X"}}, {{"dX"}}}; }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_y = call.input(0), x = call.input(1);
    d_y.require_shape_of(x);
    apply<T>(call, x, Dense<T>{d_y.data<T>()});
  }
};

}  // namespace ort_ops
