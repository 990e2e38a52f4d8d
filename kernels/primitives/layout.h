// How a small tensor lines up with a large one, for broadcasting one way and summing the other.
#pragma once

#include "plugin/tensor.h"

namespace ort_ops {

// The large tensor is [outer, pre, n, post] and the small one [outer, 1, n, 1].
struct Layout {
  int64_t outer, pre, n, post;

  ORT_OPS_HOST_DEVICE int64_t large_size() const { return outer * pre * n * post; }
  ORT_OPS_HOST_DEVICE int64_t small_size() const { return outer * n; }
};

// One small element for each row. Saying so in the type spares compiling the kernel that sums over `pre`.
struct Rows : Layout {
  Rows(int64_t count, int64_t width) : Layout{1, 1, count, width} {}
};

// Layouts that lead from `large`, which is not empty, down to `small`, which has its rank. Each one's small tensor is
// the next one's large tensor, and only the first has a `post` above 1. Nearly always there is just one.
std::vector<Layout> layouts_between(const Shape& large, const Shape& small);

}  // namespace ort_ops
