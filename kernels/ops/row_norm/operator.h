// Each device defines `evaluate(call, pass)` for both passes, which get at least one element.
#pragma once

#include <cmath>

#include "plugin/call.h"
#include "primitives/rows.h"

namespace ort_ops {

template <class A>
struct Standardiser {
  RowShape shape;
  A epsilon, inverse_width;
  bool centred;

  // What a row is centred on, given its sum. The second step makes the quotient as exact as a division.
  ORT_OPS_HOST_DEVICE A centre(A total) const {
    const A estimate = total * inverse_width;
    return centred ? std::fma(std::fma(-estimate, static_cast<A>(shape.width), total), inverse_width, estimate) : 0;
  }

  ORT_OPS_HOST_DEVICE A inverse_deviation(A sum_of_squares) const {
#ifdef __CUDA_ARCH__
    return rsqrt(sum_of_squares * inverse_width + epsilon);
#else
    return 1 / std::sqrt(sum_of_squares * inverse_width + epsilon);
#endif
  }
};

// The gradient of a row, from the deviations from its centre and from `scaled`, which is dY * Scale.
template <class A>
struct NormSlope {
  A inverse, offset, tilt;

  ORT_OPS_HOST_DEVICE NormSlope(const Standardiser<A>& norm, A sum_of_scaled, A sum_of_squares, A sum_of_products)
      : inverse(norm.inverse_deviation(sum_of_squares)),
        offset(norm.centred ? sum_of_scaled * norm.inverse_width : 0),
        tilt(sum_of_products * inverse * inverse * norm.inverse_width) {}

  ORT_OPS_HOST_DEVICE A operator()(A deviation, A scaled) const {
    return (scaled - offset - deviation * tilt) * inverse;
  }
};

template <class T>
struct RowNormPass {
  Standardiser<Wide<T>> norm;
  const T *x, *residual;  // `residual`, `bias` and `sum` may be null
  const Wide<T>*scale, *bias;
  T *y, *sum;
};

template <class T>
struct RowNormGradPass {
  Standardiser<Wide<T>> norm;
  const T *d_y, *x, *d_sum;  // `d_sum` and each output may be null
  const Wide<T>* scale;
  T* d_x;
  Wide<T>*d_scale, *d_bias;
};

class RowNormBase {
 public:
  explicit RowNormBase(const Attributes& attributes)
      : epsilon_(attributes.real("epsilon", 1e-5f)), centred_(attributes.integer("centred", 1)) {}

 protected:
  template <class A>
  Standardiser<A> standardiser(const Tensor& x, const Tensor& scale) const {
    const RowShape shape = rows_of(x);
    scale.require_shape({shape.width}, "a row");
    return {shape, epsilon_, A{1} / shape.width, centred_};
  }

 private:
  float epsilon_;
  bool centred_;
};

struct RowNorm : RowNormBase {
  using RowNormBase::RowNormBase;

  static Signature signature() {
    return {kInternalDomain,
            "RowNorm",
            {{"X"}, {"Scale", kWide}, {"Bias", kWide | kOptional}, {"Residual", kOptional}},
            {{"Y"}, {"Sum", kOptional}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0), scale = call.input(1), bias = call.input(2), residual = call.input(3);
    const auto norm = standardiser<A>(x, scale);
    bias.require_shape(scale.shape, "a row");
    residual.require_shape_of(x);
    T *y = call.template output<T>(0, x.shape), *sum = call.template output<T>(1, x.shape);
    if (x.size() == 0) return;
    evaluate(call, RowNormPass<T>{norm, x.data<T>(), residual.data<T>(), scale.data<A>(), bias.data<A>(), y, sum});
  }
};

struct RowNormGrad : RowNormBase {
  using RowNormBase::RowNormBase;

  static Signature signature() {
    return {kInternalDomain,
            "RowNormGrad",
            {{"dY"}, {"X"}, {"Scale", kWide}, {"dSum", kOptional}},
            {{"dX", kOptional}, {"dScale", kWide | kOptional}, {"dBias", kWide | kOptional}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor d_y = call.input(0), x = call.input(1), scale = call.input(2), d_sum = call.input(3);
    const auto norm = standardiser<A>(x, scale);
    d_y.require_shape_of(x);
    d_sum.require_shape_of(x);
    T* d_x = call.template output<T>(0, x.shape);
    A *d_scale = call.template output<A>(1, scale.shape), *d_bias = call.template output<A>(2, scale.shape);
    if (x.size() > 0) {
      return evaluate(call, RowNormGradPass<T>{norm, d_y.data<T>(), x.data<T>(), d_sum.data<T>(), scale.data<A>(), d_x,
                                               d_scale, d_bias});
    }
    for (A* sums : {d_scale, d_bias}) {
      if (sums) call.fill_zeros(sums, scale.size());
    }
  }
};

}  // namespace ort_ops
