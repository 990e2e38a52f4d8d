// Functions of one element, in forms that the compiler can vectorise for float32.
#pragma once

#include <limits>

#include "primitives/exponential.h"

namespace ort_ops::region {

inline float exp_of(float x) {
  const bool is_large = x > 80;
  return exp_nonpositive(is_large ? (x < 100 ? x : 100) - 20 : x) * (is_large ? 485165195.4f : 1);
}

inline float log_of(float x) {
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  const bool is_subnormal = x < 0x1p-126f;
  const uint32_t bits = bit_cast<uint32_t>(is_subnormal ? x * 0x1p24f : x);
  const int32_t exponent = int32_t(bits - kRootOfHalf) >> 23;
  const float mantissa = bit_cast<float>(bits - (uint32_t(exponent) << 23)), s = (mantissa - 1) / (mantissa + 1);
  const float series = s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const float found = series + (float(exponent) - (is_subnormal ? 24.f : 0.f)) * 0.69314718f;
  return x > 0 ? (x < INFINITY ? found : x) : x == 0 ? -INFINITY : NAN;
}

inline float erf_of(float x) {
  const float far = 1 - 2 * normal_distribution(std::fabs(x) * -1.41421356f, exp_nonpositive(-x * x));
  const float near = x * 1.12837917f * polynomial(x * x, 1.f, -1.f / 3, .1f, -1.f / 42, 1.f / 216, -1.f / 1320);
  return std::fabs(x) < 0.5f ? near : std::copysign(far, x);
}

inline double exp_of(double x) { return std::exp(x); }
inline double log_of(double x) { return std::log(x); }
inline double erf_of(double x) { return std::erf(x); }

// These pass NaN on.
template <class A>
A maximum(A a, A b) {
  return (a > b) | (a != a) ? a : b;
}

template <class A>
A minimum(A a, A b) {
  return (a < b) | (a != a) ? a : b;
}

// Integers wrap around, where C++ would leave the result open.
template <class A>
using Wrapping = std::conditional_t<std::is_integral_v<A>, uint64_t, A>;

template <class To, class From>
To converted(From x) {
  if constexpr (std::is_same_v<From, Float16> || std::is_same_v<From, BFloat16>) {
    return converted<To>(widen(x));
  } else if constexpr (std::is_same_v<To, Float16> || std::is_same_v<To, BFloat16>) {
    return narrow<To>(float(x));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return To(std::fabs(x) < 0x1p63f ? int64_t(x) : std::numeric_limits<int64_t>::min());
  } else {
    return To(x);
  }
}

}  // namespace ort_ops::region
