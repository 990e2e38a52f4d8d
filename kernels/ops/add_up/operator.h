#pragma once

#include "plugin/call.h"
#include "primitives/operands.h"

namespace ort_ops {

struct Total {
  template <class A, class... Rest>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A first, Rest... rest) const {
    return {(first + ... + rest)};
  }
};

struct AddUp {
  static Signature signature() { return {kInternalDomain, "AddUp", {{"A"}, {"B"}, {"C", kOptional}}, {{"Out"}}}; }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor a = call.input(0), b = call.input(1), c = call.input(2);
    b.require_shape_of(a);
    c.require_shape_of(a);
    const Outputs<T, 1> out{call.template output<T>(0, a.shape)};
    if (a.size() == 0) return;
    const Dense<T> first{a.data<T>()}, second{b.data<T>()};
    if (c) {
      map(call, a.size(), Total{}, out, first, second, Dense<T>{c.data<T>()});
    } else {
      map(call, a.size(), Total{}, out, first, second);
    }
  }
};

}  // namespace ort_ops
