#pragma once

#include <cmath>

#include "plugin/types.h"

namespace ort_ops {

enum class SequenceMode { kSum, kMean, kSqrt, kFirst, kLast, kMax };

struct SequencePooling {
  SequenceMode mode = SequenceMode::kSum;
  float pad_value = 0;

  bool is_plain_sum() const { return mode == SequenceMode::kSum && bit_cast<uint32_t>(pad_value) == 0; }
  ORT_OPS_HOST_DEVICE bool takes_one_row() const { return mode == SequenceMode::kFirst || mode == SequenceMode::kLast; }
  ORT_OPS_HOST_DEVICE bool divides() const { return mode == SequenceMode::kMean || mode == SequenceMode::kSqrt; }
  ORT_OPS_HOST_DEVICE int64_t row_taken(int64_t begin, int64_t end) const {
    return mode == SequenceMode::kFirst ? begin : end - 1;
  }

  // What the sum of a sequence, or its gradient, is divided by.
  template <class A>
  ORT_OPS_HOST_DEVICE A divisor(int64_t length) const {
    const A count = static_cast<A>(length);
    return mode == SequenceMode::kMean ? count : mode == SequenceMode::kSqrt ? std::sqrt(count) : 1;
  }

#ifdef __CUDACC__
  // Exact division takes several times the instructions, for two bits at most.
  template <class A, class Int>
  __device__ A divided(A value, Int length) const {
    const A count = static_cast<A>(length);
    if constexpr (sizeof(A) == 8) return value / divisor<A>(length);
    return mode == SequenceMode::kMean ? __fdividef(value, count) : value * rsqrtf(count);
  }
#endif
};

// Whether a later value takes over as the maximum. NaN beats every number, and a tie goes to the earlier one.
template <class A>
ORT_OPS_HOST_DEVICE bool beats(A later, A earlier) {
  return !(later <= earlier) & (earlier == earlier);
}

template <class A>
struct Maximum {
  A value;

  ORT_OPS_HOST_DEVICE static Maximum none() { return {-INFINITY}; }
  ORT_OPS_HOST_DEVICE Maximum with(Maximum other) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(A) == 4) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(other.value) : "f"(value));
      return other;
    }
#endif
#ifdef __CUDA_ARCH__
    return {beats(other.value, value) ? other.value : value};
#else
    // One instruction keeps an earlier NaN, so only the rare later one needs a branch.
    const A most = other.value > value ? other.value : value;
    return {other.value != other.value ? other.value : most};
#endif
  }
};

// The maximum of some rows, and the first place that has it.
template <class A, class Place>
struct Leader {
  A value;
  Place place;

  ORT_OPS_HOST_DEVICE static Leader none() { return {-INFINITY, ~Place{0}}; }
  ORT_OPS_HOST_DEVICE Leader with(Leader other) const {
    return beats(other.value, value) || (other.place < place && !beats(value, other.value)) ? other : *this;
  }
};

}  // namespace ort_ops
