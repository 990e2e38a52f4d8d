// Index arithmetic for both devices.
#pragma once

#include "plugin/types.h"

namespace ort_ops {

template <class A, class B>
ORT_OPS_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
ORT_OPS_HOST_DEVICE constexpr auto lesser(A a, B b) {
  return a < b ? a : b;
}

template <class A, class B>
ORT_OPS_HOST_DEVICE constexpr auto greater(A a, B b) {
  return a < b ? b : a;
}

ORT_OPS_HOST_DEVICE constexpr int ceil_log2(int64_t value) {
  int bits = 0;
  while ((uint64_t{1} << bits) < static_cast<uint64_t>(value)) ++bits;
  return bits;
}

ORT_OPS_HOST_DEVICE constexpr int floor_log2(int64_t value) { return ceil_log2(value + 1) - 1; }

}  // namespace ort_ops
