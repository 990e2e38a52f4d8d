// Exponentials and the normal distribution, to float32's precision, in a form that CPU compilers can vectorise.
#pragma once

#include <cmath>

#include "plugin/types.h"

namespace ort_ops {

// The most negative finite number. As a running maximum's start it keeps -inf minus -inf out of the sums.
template <class A>
constexpr A kLowest = sizeof(A) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

// The polynomial with these coefficients, from the constant term up.
template <class... Rest>
ORT_OPS_HOST_DEVICE float polynomial(float x, float constant, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return constant;
  } else {
    return polynomial(x, rest...) * x + constant;
  }
}

// e^x for x up to 1, and for NaN. Results too small for a normal number are 0.
ORT_OPS_HOST_DEVICE float exp_nonpositive(float x) {
  constexpr float kLog2E = 1.44269504f;
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * kLog2E));
  return power;
#else
  // Floats near kRounder are 1 apart, so the sum holds the biased exponent in its low bits.
  constexpr float kRounder = 0x1.8p23f + 127, kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  const float shifted = x * kLog2E + kRounder, whole = shifted - kRounder;
  const float r = x - whole * kLn2High - whole * kLn2Low, square = r * r;
  const float curve = polynomial(square, polynomial(r, 0.49999994f, 0.1666652f),
                                 polynomial(r, 0.04166839f, 0.008368749f), 0.0013814605f);
  const float power = (curve * square + r + 1) * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
  return x < -87.3f ? 0 : power;
#endif
}

ORT_OPS_HOST_DEVICE double exp_nonpositive(double x) { return exp(x); }

// 1 / x, for x of 1 or more.
ORT_OPS_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
#else
  return 1 / x;
#endif
}

ORT_OPS_HOST_DEVICE double reciprocal(double x) { return 1 / x; }

template <class A>
ORT_OPS_HOST_DEVICE A sigmoid_of(A x) {
  const A small = exp_nonpositive(-std::fabs(x));
  return (x < 0 ? small : 1) * reciprocal(1 + small);
}

ORT_OPS_HOST_DEVICE float tanh_of(float x) {
  const float small = exp_nonpositive(-2 * fabsf(x)), far = copysignf((1 - small) * reciprocal(1 + small), x);
  const float near = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return fabsf(x) < 0.25f ? near : far;
}

ORT_OPS_HOST_DEVICE double tanh_of(double x) { return tanh(x); }

// The standard normal distribution function, given bell = exp(-x^2 / 2). The lower tail keeps its relative precision.
ORT_OPS_HOST_DEVICE float normal_distribution(float x, float bell) {
  const float t = reciprocal(1 + 0.28125f * fabsf(x));
  const float tail = bell * t *
                     polynomial(t, 0.11194066f, 0.116432995f, 0.07480881f, 0.19014639f, -0.16512364f, 0.32188442f,
                                -0.18366806f, 0.03357842f);
  return x < 0 ? tail : 1 - tail;
}

ORT_OPS_HOST_DEVICE double normal_distribution(double x, double /*bell*/) {
  return 0.5 * erfc(x * -0.70710678118654752);
}

// The logarithm of a sum of exponentials, as two terms. Added up, a large maximum would round the rest away.
template <class A>
struct LogSumExp {
  A maximum, rest;

  ORT_OPS_HOST_DEVICE A log_probability(A x) const { return x - maximum - rest; }
  ORT_OPS_HOST_DEVICE A probability(A x) const { return exp_nonpositive(log_probability(x)); }
};

}  // namespace ort_ops
