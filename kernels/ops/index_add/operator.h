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

// Each device defines `sort_indices(call, scatter, order, offsets)`. On CUDA, bad indices lie past the last offset.
struct SortIndices {
  static Signature signature() {
    return {kInternalDomain,
            "SortIndices",
            {{"Like"}, {"Indices", kInt64}, {"Rows", kInt64 | kOnHost}},
            {{"Order", kInt64}, {"Offsets", kInt64}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor indices = call.input(1), row_count = call.input(2);
    indices.require_rank(1);
    row_count.require_rank(0);
    const int64_t count = indices.rows(), rows = *row_count.data<int64_t>();
    if (rows < 0 || rows == INT64_MAX) fail("Rows is %" PRId64 ", but must be from 0 to 2^63 - 2.", rows);
    if (Device::kIsHost) check_indices(indices.data<int64_t>(), count, rows);
    int64_t *order = call.template output<int64_t>(0, {count}), *offsets = call.template output<int64_t>(1, {rows + 1});
    if (count == 0) return call.fill_zeros(offsets, rows + 1);
    sort_indices(call, Scatter{indices.data<int64_t>(), count, rows, 1}, order, offsets);
  }
};

// Which row of a table each row of the sequences is.
struct Picks {
  const int64_t* indices;
  int64_t rows;

  // `rows` if it names none.
  ORT_OPS_HOST_DEVICE int64_t row(int64_t place) const { return target_row(indices[place], rows); }
};

// Each device defines `sum_picked_rows(call, segments, picks, table, out)`.
struct GatherSum {
  static Signature signature() {
    return {kInternalDomain, "GatherSum", {{"Table"}, {"Indices", kInt64}, {"Offsets", kInt64}}, {{"Out", kWide}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor table = call.input(0), indices = call.input(1);
    indices.require_rank(1);
    const Segments segments = segments_of(table, indices.rows(), call.input(2), Device::kIsHost);
    const Picks picks{indices.data<int64_t>(), table.rows()};
    if (Device::kIsHost) check_indices(picks.indices, segments.rows, picks.rows);
    const Shape shape = table.shape_with_rows(segments.count);
    Wide<T>* out = call.template output<Wide<T>>(0, shape);
    if (element_count(shape) > 0) sum_picked_rows(call, segments, picks, table.data<T>(), out);
  }
};

}  // namespace ort_ops
