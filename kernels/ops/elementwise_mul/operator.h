#pragma once

#include <algorithm>
#include <cinttypes>

#include "ops/elementwise_mul/math.h"
#include "plugin/call.h"
#include "primitives/broadcasting.h"

namespace ort_ops {

// The shapes of X and Y padded with 1s to one rank, and the shape of their product.
struct LinedUp {
  Shape x, y, out;

  LinedUp(const Tensor& tensor_x, const Tensor& tensor_y, int64_t axis) : x(tensor_x.shape), y(tensor_y.shape) {
    const bool y_is_lower = y.size() <= x.size();
    const Tensor &lower = y_is_lower ? tensor_y : tensor_x, &higher = y_is_lower ? tensor_x : tensor_y;
    const auto mismatch = [&] {
      fail("%s has shape %s, which does not line up with %s's shape, %s, at axis %" PRId64
           ". Dimensions must be equal or 1.",
           lower.name, describe(lower.shape).c_str(), higher.name, describe(higher.shape).c_str(), axis);
    };

    const auto rank = static_cast<int64_t>(higher.shape.size());
    if (axis < -1 || axis > rank) mismatch();
    Shape& padded = y_is_lower ? y : x;
    padded.insert(padded.begin(), axis == -1 ? rank - padded.size() : axis, 1);
    while (padded.size() > higher.shape.size()) {
      if (padded.back() != 1) mismatch();
      padded.pop_back();
    }
    padded.resize(rank, 1);
    for (int64_t i = 0; i < rank; ++i) {
      if (x[i] != y[i] && x[i] != 1 && y[i] != 1) mismatch();
      out.push_back(x[i] == 1 ? y[i] : x[i]);
    }
  }
};

// One of the two operands, with its padded shape.
template <class T>
struct Factor {
  const T* data;
  const Shape& shape;
};

// Writes a * b, which has the shape `full` and is not empty.
template <class T, class Device>
void multiply(Device& call, const Shape& full, Factor<T> a, Factor<T> b, T* product) {
  const auto run = [&](auto... operands) {
    map(call, element_count(full), Product{}, Outputs<T, 1>{product}, operands...);
  };
  if (a.shape == full) {
    run(Dense<T>{a.data}, broadcast(call, b.data, b.shape, full));
  } else if (b.shape == full) {
    run(Dense<T>{b.data}, broadcast(call, a.data, a.shape, full));
  } else {
    run(broadcast(call, a.data, a.shape, full), broadcast(call, b.data, b.shape, full));
  }
}

struct ElementwiseMul {
  static Signature signature() { return {kPublicDomain, "ElementwiseMul", {{"X"}, {"Y"}}, {{"Out"}}}; }

  explicit ElementwiseMul(const Attributes& attributes) : axis(attributes.integer("axis", -1)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), y = call.input(1);
    const LinedUp shapes(x, y, axis);
    T* out = call.template output<T>(0, shapes.out);
    if (element_count(shapes.out) == 0) return;
    multiply<T>(call, shapes.out, {x.data<T>(), shapes.x}, {y.data<T>(), shapes.y}, out);
  }

  int64_t axis;
};

struct ElementwiseMulGrad {
  static Signature signature() {
    return {kInternalDomain, "ElementwiseMulGrad", {{"dOut"}, {"X"}, {"Y"}}, {{"dX", kOptional}, {"dY", kOptional}}};
  }

  explicit ElementwiseMulGrad(const Attributes& attributes) : axis(attributes.integer("axis", -1)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0), x = call.input(1), y = call.input(2);
    const LinedUp shapes(x, y, axis);
    d_out.require_shape(shapes.out, "Out");
    T* dx = call.template output<T>(0, x.shape);
    T* dy = call.template output<T>(1, y.shape);
    if (d_out.size() == 0) {
      if (dx) call.fill_zeros(dx, x.size());
      if (dy) call.fill_zeros(dy, y.size());
      return;
    }
    const Factor<T> factor_x{x.data<T>(), shapes.x}, factor_y{y.data<T>(), shapes.y};
    if (dx && dy && shapes.x == shapes.out) return both_gradients(call, d_out, factor_x, factor_y, dx, dy);
    if (dx && dy && shapes.y == shapes.out) return both_gradients(call, d_out, factor_y, factor_x, dy, dx);
    if (dx) one_gradient(call, d_out, shapes.x, factor_y, dx);
    if (dy) one_gradient(call, d_out, shapes.y, factor_x, dy);
  }

  int64_t axis;

 private:
  // In one pass, where the factor `full` has dOut's shape.
  template <class T, class Device>
  static void both_gradients(Device& call, const Tensor& d_out, Factor<T> full, Factor<T> other, T* d_full,
                             T* d_other) {
    const Dense<T> dense_d_out{d_out.data<T>()}, dense_full{full.data};
    if (other.shape == d_out.shape) {
      map(call, d_out.size(), ProductBackward{}, Outputs<T, 2>{d_full, d_other}, dense_d_out, dense_full,
          Dense<T>{other.data});
    } else {
      sum_to_shape(call, d_out.shape, other.shape, ProductBackward{}, d_other, Outputs<T, 1>{d_full}, dense_d_out,
                   dense_full, broadcast(call, other.data, other.shape, d_out.shape));
    }
  }

  // The gradient of the factor of shape `shape`.
  template <class T, class Device>
  static void one_gradient(Device& call, const Tensor& d_out, const Shape& shape, Factor<T> other, T* gradient) {
    if (shape == d_out.shape) return multiply<T>(call, shape, {d_out.data<T>(), shape}, other, gradient);
    sum_to_shape(call, d_out.shape, shape, Product{}, gradient, Outputs<T, 0>{}, Dense<T>{d_out.data<T>()},
                 broadcast(call, other.data, other.shape, d_out.shape));
  }
};

}  // namespace ort_ops
