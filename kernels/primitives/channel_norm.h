// BatchNorm's formulas, for one channel.
#pragma once

#include <cmath>

#include "primitives/integers.h"

namespace ort_ops {

// Within two units in the last place.
template <class A>
ORT_OPS_HOST_DEVICE A ratio(A above, A count) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return __fdividef(above, count);
#endif
  return above / count;
}

// What is known of some values. Merging such records never subtracts large squares.
template <class A>
struct Moments {
  A count, mean, squares;  // the last is the sum of squared distances from the mean

  // From the sums of the values' distances to `origin`, which should be one of them, and of their squares.
  ORT_OPS_HOST_DEVICE static Moments around(A origin, A count, A sum, A sum_of_squares) {
    const A shift = count > 0 ? ratio(sum, count) : 0, squares = sum_of_squares - shift * sum;
    return {count, origin + shift, squares < 0 ? 0 : squares};
  }

  ORT_OPS_HOST_DEVICE void merge(const Moments& other) {
    const A total = count + other.count, share = count > 0 ? ratio(other.count, total) : 1, gap = other.mean - mean;
    squares += other.squares + gap * share * (gap * count);
    mean += gap * share;
    count = total;
  }
};

// Where BatchStatistics puts what it found. The last two may be null.
template <class A>
struct StatisticsOutputs {
  const A *running_mean, *running_variance;
  A rate;
  A *mean, *variance, *next_mean, *next_variance;

  ORT_OPS_HOST_DEVICE void set(int64_t channel, const Moments<A>& found) const {
    const bool is_alone = found.count == 1, moves = found.count > 1;  // one value has no statistics
    mean[channel] = is_alone ? running_mean[channel] : found.mean;
    variance[channel] = is_alone ? running_variance[channel] : moves ? found.squares / found.count : 0;
    if (next_mean) next_mean[channel] = moved(running_mean[channel], found.mean, moves);
    if (next_variance) {
      next_variance[channel] = moved(running_variance[channel], found.squares / (found.count - 1), moves);
    }
  }

  ORT_OPS_HOST_DEVICE A moved(A running, A found, bool is_defined) const {
    return is_defined ? running + (found - running) * rate : running;
  }
};

// The backward pass tells from this same arithmetic which outputs Relu cut off.
template <class A>
ORT_OPS_HOST_DEVICE A normalised(A x, A mean, A gain, A bias) {
#ifdef __CUDA_ARCH__
  return fma(x - mean, gain, bias);
#else
  return (x - mean) * gain + bias;
#endif
}

// Lets NaN through.
template <class A>
ORT_OPS_HOST_DEVICE A where_positive(A test, A value) {
  return test <= 0 ? 0 : value;
}

// Each vector may be null, which leaves its step out.
template <class A>
struct Normaliser {
  const A *scales, *biases, *means, *variances;
  A epsilon;
  bool relu;

  ORT_OPS_HOST_DEVICE A mean(int64_t c) const { return means ? means[c] : 0; }
  ORT_OPS_HOST_DEVICE A bias(int64_t c) const { return biases ? biases[c] : 0; }
  ORT_OPS_HOST_DEVICE A inverse(int64_t c) const { return variances ? 1 / std::sqrt(variances[c] + epsilon) : 1; }
  ORT_OPS_HOST_DEVICE A gain(int64_t c) const { return (scales ? scales[c] : 1) * inverse(c); }
};

// The gradient that reaches x through the batch's mean and variance: (x - mean) * slope + offset.
template <class A>
struct ThroughStatistics {
  Normaliser<A> norm;
  const A *d_scale, *d_bias;
  A count;

  // One value is normalised by the running statistics, which do not depend on it.
  ORT_OPS_HOST_DEVICE A share(A total) const { return count > 1 ? total / count : 0; }
  ORT_OPS_HOST_DEVICE A slope(int64_t c) const { return share(-norm.gain(c) * norm.inverse(c) * d_scale[c]); }
  ORT_OPS_HOST_DEVICE A offset(int64_t c) const { return share(-norm.gain(c) * d_bias[c]); }
};

template <class A>
struct GradientSums {
  A plain, centred;  // of the gradient, and of the gradient times (x - mean)

  ORT_OPS_HOST_DEVICE void merge(const GradientSums& other) { plain += other.plain, centred += other.centred; }
};

// Either may be null.
template <class A>
struct ParameterGradients {
  Normaliser<A> norm;
  A *d_scale, *d_bias;

  ORT_OPS_HOST_DEVICE void set(int64_t channel, const GradientSums<A>& sums) const {
    if (d_scale) d_scale[channel] = sums.centred * norm.inverse(channel);
    if (d_bias) d_bias[channel] = sums.plain;
  }
};

}  // namespace ort_ops
