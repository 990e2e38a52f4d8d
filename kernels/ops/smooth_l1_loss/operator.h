#pragma once

#include "ops/smooth_l1_loss/math.h"
#include "plugin/call.h"

namespace ort_ops {

// X, Y and the weights, with their shapes checked.
struct SmoothL1Inputs {
  Tensor x, y, inside, outside;

  SmoothL1Inputs(const Call& call, size_t first)
      : x(call.input(first)), y(call.input(first + 1)), inside(call.input(first + 2)), outside(call.input(first + 3)) {
    x.require_rank_at_least(2, " Reshape [N] to [N, 1].");
    for (const Tensor* other : {&y, &inside, &outside}) other->require_shape_of(x);
  }

  Shape out_shape() const { return {x.rows(), 1}; }
  Rows layout() const { return {x.rows(), x.row_size()}; }

  // The usual case, with no weights, gets a loop of its own that needs fewer registers.
  template <class T, class Loop>
  void with_operands(Loop loop) const {
    const Dense<T> dense_x{x.data<T>()}, dense_y{y.data<T>()};
    if (inside || outside) {
      loop(dense_x, dense_y, DenseOrOnes<T>{inside.data<T>()}, DenseOrOnes<T>{outside.data<T>()});
    } else {
      loop(dense_x, dense_y, Ones{}, Ones{});
    }
  }
};

inline float read_sigma(const Attributes& attributes) {
  const float sigma = attributes.real("sigma", 1);
  if (!(sigma > 0)) fail("sigma is %g, but must be greater than 0.", sigma);
  return sigma;
}

struct SmoothL1Loss {
  static Signature signature() {
    return {kPublicDomain,
            "SmoothL1Loss",
            {{"X"}, {"Y"}, {"InsideWeight", kOptional}, {"OutsideWeight", kOptional}},
            {{"Out"}, {"Diff", kOptional}}};
  }

  explicit SmoothL1Loss(const Attributes& attributes) : sigma(read_sigma(attributes)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const SmoothL1Inputs inputs(call, 0);
    T* out = call.template output<T>(0, inputs.out_shape());
    T* diff = call.template output<T>(1, inputs.x.shape);
    if (inputs.x.size() == 0) return call.fill_zeros(out, inputs.x.rows());
    const SmoothL1Forward<Wide<T>> math{SmoothL1<Wide<T>>(sigma)};
    inputs.with_operands<T>(
        [&](auto... operands) { sum(call, inputs.layout(), math, Sums<T>{out}, Outputs<T, 1>{diff}, operands...); });
  }

  float sigma;
};

struct SmoothL1LossGrad {
  static Signature signature() {
    return {kInternalDomain,
            "SmoothL1LossGrad",
            {{"dOut"}, {"X"}, {"Y"}, {"InsideWeight", kOptional}, {"OutsideWeight", kOptional}},
            {{"dX", kOptional}, {"dY", kOptional}}};
  }

  explicit SmoothL1LossGrad(const Attributes& attributes) : sigma(read_sigma(attributes)) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0);
    const SmoothL1Inputs inputs(call, 1);
    d_out.require_shape(inputs.out_shape(), "Out");
    T* dx = call.template output<T>(0, inputs.x.shape);
    T* dy = call.template output<T>(1, inputs.x.shape);
    if (inputs.x.size() == 0 || !(dx || dy)) return;
    const SmoothL1Backward<Wide<T>> math{SmoothL1<Wide<T>>(sigma)};
    const Broadcast<T> per_row{d_out.data<T>(), inputs.layout()};
    inputs.with_operands<T>(
        [&](auto... operands) { map(call, inputs.x.size(), math, Outputs<T, 2>{dx, dy}, operands..., per_row); });
  }

  float sigma;
};

}  // namespace ort_ops
