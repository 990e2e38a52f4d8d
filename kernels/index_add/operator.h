#pragma once

#include <cinttypes>

#include "common/call.h"
#include "common/segments.h"

namespace ort_ops {

// The row that an index names, or `rows` if it names none.
ORT_OPS_HOST_DEVICE int64_t target_row(int64_t index, int64_t rows) {
  return index < -rows || index >= rows ? rows : index < 0 ? index + rows : index;
}

struct Scatter {
  const int64_t* indices;
  int64_t count, rows, width;
};

inline void check_indices(const int64_t* indices, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i) {
    if (target_row(indices[i], rows) == rows) {
      fail("Indices[%" PRId64 "] is %" PRId64 ", but there are only %" PRId64 " rows.", i, indices[i], rows);
    }
  }
}

class Cpu;
class Cuda;

// Adds updates to what `out` holds, and touches no other rows. A is float or double.
template <class A>
void add_to_rows(Cpu& call, const Scatter& scatter, const A* updates, A* out);
template <class A>
void add_to_rows(Cuda& call, const Scatter& scatter, const A* updates, A* out);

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

}  // namespace ort_ops
