#pragma once

#include <cinttypes>

#include "plugin/call.h"
#include "primitives/scatter.h"
#include "primitives/segments.h"

namespace ort_ops {

// Each device defines `add_by_row(call, scatter, updates, out)`. It adds in a fixed order, which atomics would not.
struct IndexAdd {
  static Signature signature() {
    return {kInternalDomain, "IndexAdd", {{"Updates"}, {"Indices", kInt64}, {"Rows", kInt64 | kOnHost}}, {{"Out"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor updates = call.input(0), indices = call.input(1), row_count = call.input(2);
    updates.require_rank_at_least(1);
    indices.require_rank(1);
    row_count.require_rank(0);
    const int64_t count = updates.rows(), rows = *row_count.data<int64_t>();
    if (indices.rows() != count) {
      fail("Updates has %" PRId64 " rows, so Indices needs as many, but has %" PRId64 ".", count, indices.rows());
    }
    if (rows < 0) fail("Rows is %" PRId64 ", but must not be negative.", rows);
    if (Device::kIsHost) check_indices(indices.data<int64_t>(), count, rows);

    const Shape shape = updates.shape_with_rows(rows);
    T* out = call.template output<T>(0, shape);
    if (element_count(shape) == 0 || count == 0) return call.fill_zeros(out, element_count(shape));
    add_by_row(call, Scatter{indices.data<int64_t>(), count, rows, updates.row_size()}, updates.data<T>(), out);
  }
};

// Which row of a table each update is. Without sources, it is the row of its own number.
struct Picks {
  const int64_t* sources;
  int64_t rows;

  // `rows` if it names none.
  ORT_OPS_HOST_DEVICE int64_t row(int64_t update) const { return sources ? target_row(sources[update], rows) : update; }
};

// Each device defines `add_picked_rows(call, scatter, picks, table, out)`.
struct GatherAdd {
  static Signature signature() {
    return {kInternalDomain,
            "GatherAdd",
            {{"Table"}, {"Indices", kInt64}, {"Rows", kInt64 | kOnHost}, {"Sources", kInt64 | kOptional}},
            {{"Out", kWide}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor table = call.input(0), indices = call.input(1), row_count = call.input(2), sources = call.input(3);
    table.require_rank_at_least(1);
    indices.require_rank(1);
    row_count.require_rank(0);
    if (sources) sources.require_rank(1);
    indices.require_shape({(sources ? sources : table).rows()}, "the updates' rows");
    const int64_t count = indices.rows(), rows = *row_count.data<int64_t>();
    if (rows < 0) fail("Rows is %" PRId64 ", but must not be negative.", rows);
    const Picks picks{sources ? sources.data<int64_t>() : nullptr, table.rows()};
    if (Device::kIsHost) check_indices(indices.data<int64_t>(), count, rows);
    if (Device::kIsHost && sources) check_indices(picks.sources, count, picks.rows, "Sources");

    const Shape shape = table.shape_with_rows(rows);
    Wide<T>* out = call.template output<Wide<T>>(0, shape);
    if (element_count(shape) == 0 || count == 0) return call.fill_zeros(out, element_count(shape));
    add_picked_rows(call, Scatter{indices.data<int64_t>(), count, rows, table.row_size()}, picks, table.data<T>(), out);
  }
};

}  // namespace ort_ops
