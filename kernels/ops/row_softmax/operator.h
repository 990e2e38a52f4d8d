// Each device defines `evaluate(call, pass)` for both passes, which get at least one element.
#pragma once

#include "plugin/call.h"
#include "primitives/exponential.h"
#include "primitives/rows.h"

namespace ort_ops {

// A wholly masked row's softmax is NaN, which models replace with 0. It then receives no gradient, and passes none on.
template <class A>
ORT_OPS_HOST_DEVICE A unless_masked(A y, A d_y) {
  return (y != y) & (d_y == 0) ? 0 : y;
}

// The gradient of an element needs `total`, the sum of `term` over its row.
template <bool kIsLog>
struct SoftmaxSlope {
  template <class A>
  ORT_OPS_HOST_DEVICE static A term(A y, A d_y) {
    return kIsLog ? d_y : d_y * unless_masked(y, d_y);
  }

  template <class A>
  ORT_OPS_HOST_DEVICE static A gradient(A y, A d_y, A total) {
    return kIsLog ? d_y - exp_nonpositive(y) * total : unless_masked(y, d_y) * (d_y - total);
  }
};

template <class T>
struct SoftmaxPass {
  RowShape shape;
  bool is_log;
  const T* x;
  T* y;
};

template <class T>
struct SoftmaxGradPass {
  RowShape shape;
  bool is_log;
  const T *d_y, *y;
  T* d_x;
};

struct RowSoftmax {
  static Signature signature() { return {kInternalDomain, "RowSoftmax", {{"X"}}, {{"Y"}}}; }

  explicit RowSoftmax(const Attributes& attributes) : is_log(attributes.integer("log", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0);
    const SoftmaxPass<T> pass{rows_of(x), is_log, x.data<T>(), call.template output<T>(0, x.shape)};
    if (x.size() > 0) evaluate(call, pass);
  }

  bool is_log;
};

struct RowSoftmaxGrad {
  static Signature signature() { return {kInternalDomain, "RowSoftmaxGrad", {{"dY"}, {"Y"}}, {{"dX"}}}; }

  explicit RowSoftmaxGrad(const Attributes& attributes) : is_log(attributes.integer("log", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_y = call.input(0), y = call.input(1);
    d_y.require_shape_of(y);
    const SoftmaxGradPass<T> pass{rows_of(y), is_log, d_y.data<T>(), y.data<T>(), call.template output<T>(0, y.shape)};
    if (y.size() > 0) evaluate(call, pass);
  }

  bool is_log;
};

}  // namespace ort_ops
