#pragma once

#include <cstdio>
#include <cstdlib>

#include "plugin/call.h"
#include "primitives/channels.h"

namespace ort_ops {

// Each device defines `measure_channels(call, size, x, outputs)`.
struct BatchStatistics {
  static Signature signature() {
    return {
        kInternalDomain,
        "BatchStatistics",
        {{"X"}, {"RunningMean", kWide}, {"RunningVariance", kWide}},
        {{"Mean", kWide}, {"Variance", kWide}, {"NextMean", kWide | kOptional}, {"NextVariance", kWide | kOptional}}};
  }

  explicit BatchStatistics(const Attributes& attributes)
      : rate(1 - shortest_decimal(attributes.real("momentum", 0.9f))) {}

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0);
    const auto size = ChannelRows::of(x);
    const A *mean = size.vector<A>(call, 1), *variance = size.vector<A>(call, 2);
    const auto output = [&](int index) { return call.template output<A>(index, {size.channels}); };
    const StatisticsOutputs<A> outputs{mean, variance, A(rate), output(0), output(1), output(2), output(3)};
    if (size.channels > 0) measure_channels(call, size, x.data<T>(), outputs);
  }

  // An attribute is a float32; this is the number that was meant.
  static double shortest_decimal(float value) {
    char text[32];
    for (int digits = 1; digits <= 9; ++digits) {
      snprintf(text, sizeof(text), "%.*g", digits, value);
      if (strtof(text, nullptr) == value) break;
    }
    return strtod(text, nullptr);
  }

  double rate;
};

// Each device defines `normalise(call, size, norm, x, residual, y)`.
struct BatchNorm {
  static Signature signature() {
    constexpr unsigned kVector = kWide | kOptional;
    return {kInternalDomain,
            "BatchNorm",
            {{"X"},
             {"Scale", kVector},
             {"Bias", kVector},
             {"Mean", kVector},
             {"Variance", kVector},
             {"Residual", kOptional}},
            {{"Y"}}};
  }

  explicit BatchNorm(const Attributes& attributes) : options(attributes) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0);
    const auto size = ChannelRows::of(x);
    const auto norm = options.read<Wide<T>>(call, 1, size);
    const T* residual = input_like<T>(call, 5, x);
    T* y = call.template output<T>(0, x.shape);
    if (x.size() > 0) normalise(call, size, norm, x.data<T>(), residual, y);
  }

  NormOptions options;
};

// The gradient ahead of Relu: `first` plus `second`, where the output was positive. All but `first` may be null.
template <class T>
struct Upstream {
  const T *first, *second, *x, *y;
  Normaliser<Wide<T>> norm;
};

// Each device defines two passes, whose outputs may be null:
//   sum_gradient(call, size, upstream, parameters, d_residual, d_x), which takes the statistics for constants;
//   spread_gradient(call, size, upstream, through, d_x), which does not.
struct BatchNormGrad {
  static Signature signature() {
    constexpr unsigned kVector = kWide | kOptional;
    return {kInternalDomain,
            "BatchNormGrad",
            {{"dY"},
             {"dYMore", kOptional},
             {"X", kOptional},
             {"Y", kOptional},
             {"Scale", kVector},
             {"Bias", kVector},
             {"Mean", kVector},
             {"Variance", kVector}},
            {{"dX", kOptional}, {"dScale", kVector}, {"dBias", kVector}, {"dResidual", kOptional}}};
  }

  explicit BatchNormGrad(const Attributes& attributes)
      : options(attributes), training(attributes.integer("training", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor dy = call.input(0);
    const auto size = ChannelRows::of(dy);
    const auto like = [&](int index) { return input_like<T>(call, index, dy); };
    Upstream<T> upstream{dy.data<T>(), like(1), like(2), like(3), options.read<A>(call, 4, size)};
    if (!call.input(2) && (training || (options.relu && !call.input(3)))) fail("X is required, but missing.");

    T *d_x = call.template output<T>(0, dy.shape), *d_residual = call.template output<T>(3, dy.shape);
    A *d_scale = call.template output<A>(1, {size.channels}), *d_bias = call.template output<A>(2, {size.channels});
    if (dy.size() == 0) {
      if (d_scale) call.fill_zeros(d_scale, size.channels);
      if (d_bias) call.fill_zeros(d_bias, size.channels);
      return;
    }
    const bool spreads = training && d_x;
    if (spreads && !d_scale) d_scale = call.template scratch<A>(size.channels);
    if (spreads && !d_bias) d_bias = call.template scratch<A>(size.channels);
    const ParameterGradients<A> parameters{upstream.norm, d_scale, d_bias};
    sum_gradient(call, size, upstream, parameters, d_residual, spreads ? nullptr : d_x);
    if (!spreads) return;
    if (d_residual) {
      upstream = {d_residual, nullptr, upstream.x, nullptr, upstream.norm};
      upstream.norm.relu = false;
    }
    spread_gradient(call, size, upstream, ThroughStatistics<A>{upstream.norm, d_scale, d_bias, A(size.rows)}, d_x);
  }

  NormOptions options;
  bool training;
};

}  // namespace ort_ops
