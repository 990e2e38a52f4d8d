// Adding rows at indices, for any operator. IndexAdd's kernels define the loop.
#pragma once

#include <cinttypes>

#include "plugin/tensor.h"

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

}  // namespace ort_ops
