// Rows cut into sequences by offsets. Each device has the two loops over them, which are each other's gradient:
//
//   expand_segments(call, segments, x, out)   repeats row i of x over sequence i
//   sum_segments(call, segments, rows, out)   sums sequence i into row i of out
//
// The CPU's need offsets that passed check_offsets. CUDA's take any, stay in bounds and write NaN for bad ones.
#pragma once

#include "plugin/tensor.h"

namespace ort_ops {

struct Segments {
  const int64_t* offsets;  // count + 1 entries, on the device
  int64_t count, rows, width;
};

// A summary of some rows that is a plain sum.
template <class A>
struct PartialSum {
  A value;

  ORT_OPS_HOST_DEVICE static PartialSum none() { return {0}; }
  ORT_OPS_HOST_DEVICE PartialSum with(PartialSum other) const { return {value + other.value}; }
};

// Fails on the first bad one of `count` + 1 offsets in host memory.
void check_offsets(const int64_t* offsets, int64_t count, int64_t rows);

// The sequences of `rows` rows that are like those of `like`. Fails on bad shapes, and on bad offsets if `on_host`.
Segments segments_of(const Tensor& like, int64_t rows, const Tensor& offsets, bool on_host);
Segments segments_of(const Tensor& x, const Tensor& offsets, bool on_host);

// The value of an input that stands for a tensor's row count.
int64_t stated_rows(const Tensor& rows);

constexpr const char* kLengthsAdvice = "Are these lengths? Use ort_ops.offsets(lengths).";

}  // namespace ort_ops
