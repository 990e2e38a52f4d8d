#include <algorithm>
#include <numeric>

#include "common/cpu/loops.h"
#include "common/registry.h"
#include "index_add/operator.h"

namespace ort_ops {

// A counting sort.
template <class T>
Grouped<T> group_by_row(Cpu& call, const T* updates, int64_t width, const int64_t* indices, int64_t count,
                        int64_t rows) {
  // Counted one place late, so that each row's cursor ends up as the next row's offset.
  int64_t* offsets = call.scratch<int64_t>(rows + 2);
  int64_t* cursors = offsets + 1;
  std::fill_n(offsets, rows + 2, 0);
  for (int64_t i = 0; i < count; ++i) ++cursors[target_row(indices[i], rows) + 1];
  std::partial_sum(cursors, cursors + rows + 1, cursors);

  T* sorted = call.scratch<T>(count * width);
  if (width == 1) {
    for (int64_t i = 0; i < count; ++i) sorted[cursors[target_row(indices[i], rows)]++] = updates[i];
    return {sorted, offsets};
  }
  int64_t* places = call.scratch<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) places[i] = cursors[target_row(indices[i], rows)]++;
  call.parallel_for(count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) std::copy_n(updates + i * width, width, sorted + places[i] * width);
  });
  return {sorted, offsets};
}

static const Registration<Cpu, IndexAdd> registration;

}  // namespace ort_ops
