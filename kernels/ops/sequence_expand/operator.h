#pragma once

#include <cinttypes>

#include "plugin/call.h"
#include "primitives/pooling_loops.h"

namespace ort_ops {

struct SequenceExpand {
  static Signature signature() {
    return {kPublicDomain, "SequenceExpand", {{"X"}, {"Offsets", kInt64}, {"Y", kOptional | kAnyType}}, {{"Out"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), offsets = call.input(1), y = call.input(2);
    x.require_rank_at_least(1);
    offsets.require_rank(1);
    y.require_rank_at_least(1);
    const int64_t count = x.rows();
    if (offsets.rows() - 1 != count) {
      fail("X has %" PRId64 " rows, so Offsets needs %" PRIu64 " entries, but has %" PRId64 ". %s", count,
           static_cast<uint64_t>(count) + 1, offsets.rows(), kLengthsAdvice);
    }

    const int64_t* entries = offsets.data<int64_t>();
    int64_t rows = y ? y.rows() : 0;
    if (!y || Device::kIsHost) {
      const int64_t* on_host = call.read_back(entries, count + 1);
      if (!y) rows = on_host[count];
      check_offsets(on_host, count, rows);
    }
    const Shape shape = x.shape_with_rows(rows);
    T* out = call.template output<T>(0, shape);
    if (element_count(shape) > 0)
      spread_pooled(call, Segments{entries, count, rows, x.row_size()}, {}, x.data<T>(), out);
  }
};

struct SequenceExpandGrad {
  static Signature signature() {
    return {kInternalDomain, "SequenceExpandGrad", {{"dOut"}, {"Offsets", kInt64}}, {{"dX"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0), offsets = call.input(1);
    const Segments segments = segments_of(d_out, offsets, Device::kIsHost);
    const Shape shape = d_out.shape_with_rows(segments.count);
    T* dx = call.template output<T>(0, shape);
    if (element_count(shape) == 0) return;
    // On narrow rows, pooling gives up some speed at even lengths to be proof against skew. It wins on tiny sequences.
    constexpr int64_t kTinyRows = 8;
    if (segments.rows / segments.count < kTinyRows) return pool(call, segments, {}, d_out.data<T>(), dx);
    sum_segments(call, segments, d_out.data<T>(), dx);
  }
};

}  // namespace ort_ops
