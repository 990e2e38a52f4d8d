// The element types, and conversion to and from the type that each computes in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "plugin/ort_api.h"

#ifdef __CUDACC__
#define ORT_OPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ORT_OPS_HOST_DEVICE inline
#endif

// For explicit instantiations.
#define ORT_OPS_FOR_EACH_FLOAT(MACRO) MACRO(float) MACRO(double) MACRO(Float16) MACRO(BFloat16)

namespace ort_ops {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type that T computes and accumulates in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

using ort::ElementType;

template <class T>
constexpr ElementType kElementType = std::is_same_v<T, float>      ? ElementType::kFloat32
                                     : std::is_same_v<T, double>   ? ElementType::kFloat64
                                     : std::is_same_v<T, Float16>  ? ElementType::kFloat16
                                     : std::is_same_v<T, BFloat16> ? ElementType::kBFloat16
                                                                   : ElementType::kInt64;

template <class To, class From>
ORT_OPS_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A>
ORT_OPS_HOST_DEVICE A not_a_number() {
  return bit_cast<float>(0x7FC00000u);
}

ORT_OPS_HOST_DEVICE float widen(float value) { return value; }
ORT_OPS_HOST_DEVICE double widen(double value) { return value; }
ORT_OPS_HOST_DEVICE float widen(int64_t value) { return static_cast<float>(value); }
ORT_OPS_HOST_DEVICE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

ORT_OPS_HOST_DEVICE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const int32_t magnitude = value.bits & 0x7FFF;
  const int32_t exponent_shift = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const float normal = bit_cast<float>((magnitude << 13) + (exponent_shift << 23));
  const float absolute = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f : normal;
  return bit_cast<float>(bit_cast<uint32_t>(absolute) | (value.bits & 0x8000u) << 16);
#endif
}

// Drops the low `count` bits, rounding to the nearest and ties to even.
ORT_OPS_HOST_DEVICE uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

template <class T>
ORT_OPS_HOST_DEVICE T narrow(Wide<T> value) {
  return value;
}

template <>
ORT_OPS_HOST_DEVICE BFloat16 narrow<BFloat16>(float value) {
  return {static_cast<uint16_t>(value != value ? 0x7FC0 : round_off(bit_cast<uint32_t>(value), 16))};
}

template <>
ORT_OPS_HOST_DEVICE Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  Float16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  const float absolute = bit_cast<float>(magnitude);
  // Floats from 0.5 up are 2^-24 apart, as float16's subnormals are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(absolute + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = round_off(magnitude - ((127 - 15) << 23), 13);
  const uint32_t not_finite = value != value ? 0x7E00 : 0x7C00;
  const uint32_t rounded = absolute < 0x1p-14f ? subnormal : absolute < 0x1p16f ? normal : not_finite;
  return {static_cast<uint16_t>(rounded | (bits >> 16 & 0x8000))};
#endif
}

}  // namespace ort_ops
