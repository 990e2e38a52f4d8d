// Each device defines `plan_copies`, `repeat_sequences`, `write_repeated_offsets` and `add_copies`; CUDA also
// `write_nan`.
#pragma once

#include <cinttypes>

#include "plugin/call.h"
#include "primitives/segments.h"

namespace ort_ops {

// The output's rows and sequences together stay below this, up to which float64 counts exactly.
constexpr double kTooManyCopies = 0x1p53;

// Where the copies of each sequence go. All pointers are to the device's memory.
struct Copies {
  Segments segments;
  const int64_t* repeats;
  bool is_uniform;  // whether one entry of `repeats` counts for all
  // Unless uniform, the first row and the first sequence of the output for each sequence, and then their totals.
  const int64_t *first_rows = nullptr, *first_sequences = nullptr;
  // The output's rows and sequences. On CUDA both are -1 if an offset or a repeat is bad.
  const int64_t* totals = nullptr;

  ORT_OPS_HOST_DEVICE int64_t count_of(int64_t sequence) const { return repeats[is_uniform ? 0 : sequence]; }
  ORT_OPS_HOST_DEVICE int64_t length_of(int64_t sequence) const {
    return segments.offsets[sequence + 1] - segments.offsets[sequence];
  }
  ORT_OPS_HOST_DEVICE int64_t first_row(int64_t sequence) const {
    return is_uniform ? segments.offsets[sequence] * *repeats : first_rows[sequence];
  }
  ORT_OPS_HOST_DEVICE int64_t first_sequence(int64_t sequence) const {
    return is_uniform ? sequence * *repeats : first_sequences[sequence];
  }
};

inline Copies copies_of(const Segments& segments, const Tensor& repeats) {
  if (repeats.shape.size() > 1) {
    fail("Repeats has shape %s, but needs rank 1. A scalar works too.", describe(repeats.shape).c_str());
  }
  if (!repeats.shape.empty() && repeats.rows() != segments.count) {
    fail("Offsets describes %" PRId64 " sequences, so Repeats needs as many entries, but has %" PRId64 ".",
         segments.count, repeats.rows());
  }
  return {segments, repeats.data<int64_t>(), repeats.shape.empty()};
}

struct SequenceRepeat {
  static Signature signature() {
    return {kPublicDomain,
            "SequenceRepeat",
            {{"X"}, {"Offsets", kInt64}, {"Repeats", kInt64}},
            {{"Out"}, {"OutOffsets", kOptional | kInt64}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0);
    const Segments segments = segments_of(x, call.input(1), Device::kIsHost);
    const Copies copies = plan_copies(call, copies_of(segments, call.input(2)));
    const int64_t* totals = call.read_back(copies.totals, 2);
    // Bad values give NaN in the shape of X, with its offsets.
    const bool valid = totals[0] >= 0;
    const int64_t rows = valid ? totals[0] : segments.rows, count = valid ? totals[1] : segments.count;
    const Shape shape = x.shape_with_rows(rows);
    T* out = call.template output<T>(0, shape);
    int64_t* out_offsets = call.template output<int64_t>(1, {count + 1});
    if (const int64_t size = element_count(shape); size > 0) {
      if constexpr (!Device::kIsHost) {
        if (!valid) write_nan(call, size, out);
      }
      if (valid) repeat_sequences(call, copies, rows, x.data<T>(), out);
    }
    if (!out_offsets) return;
    valid ? write_repeated_offsets(call, copies, count, out_offsets)
          : call.copy(segments.offsets, count + 1, out_offsets);
  }
};

struct SequenceRepeatGrad {
  static Signature signature() {
    return {kInternalDomain,
            "SequenceRepeatGrad",
            {{"dOut"}, {"Offsets", kInt64}, {"Repeats", kInt64}, {"Rows", kInt64 | kOnHost}},
            {{"dX"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0);
    const Segments segments = segments_of(d_out, stated_rows(call.input(3)), call.input(1), Device::kIsHost);
    const Copies copies = plan_copies(call, copies_of(segments, call.input(2)));
    if (Device::kIsHost && copies.totals[0] != d_out.rows()) {
      fail("dOut has %" PRId64 " rows, but Out has %" PRId64 ".", d_out.rows(), copies.totals[0]);
    }
    const Shape shape = d_out.shape_with_rows(segments.rows);
    T* dx = call.template output<T>(0, shape);
    if (element_count(shape) > 0) add_copies(call, copies, d_out.rows(), d_out.data<T>(), dx);
  }
};

}  // namespace ort_ops
