#include <algorithm>
#include <numeric>

#include "ops/index_add/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

// For narrow rows, sorting would cost more than one thread's additions.
template <class T>
void add_in_turn(Cpu& call, const Scatter& scatter, const T* updates, T* out) {
  const int64_t width = scatter.width, size = scatter.rows * width;
  double* sums = call.scratch<double>(size);
  call.fill_zeros(sums, size);
  for (int64_t i = 0; i < scatter.count; ++i) {
    double* row = sums + target_row(scatter.indices[i], scatter.rows) * width;
    for (int64_t column = 0; column < width; ++column) row[column] += widen(updates[i * width + column]);
  }
  call.parallel_for(size, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = narrow<T>(static_cast<Wide<T>>(sums[i]));
  });
}

// A counting sort by target row, and then a sum over each row's run.
template <class T>
void add_by_row(Cpu& call, const Scatter& scatter, const T* updates, T* out) {
  constexpr int64_t kNarrowWidth = 4;
  const int64_t* indices = scatter.indices;
  const int64_t count = scatter.count, rows = scatter.rows, width = scatter.width;
  if (width <= kNarrowWidth) return add_in_turn(call, scatter, updates, out);

  // Counted one place late, so that each row's cursor ends up as the next row's offset.
  int64_t* offsets = call.scratch<int64_t>(rows + 2);
  int64_t* cursors = offsets + 1;
  std::fill_n(offsets, rows + 2, 0);
  for (int64_t i = 0; i < count; ++i) ++cursors[target_row(indices[i], rows) + 1];
  std::partial_sum(cursors, cursors + rows + 1, cursors);

  T* sorted = call.scratch<T>(count * width);
  int64_t* places = call.scratch<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) places[i] = cursors[target_row(indices[i], rows)]++;
  call.parallel_for(count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) std::copy_n(updates + i * width, width, sorted + places[i] * width);
  });
  sum_segments(call, Segments{offsets, rows, count, width}, sorted, out);
}

template <class A>
void add_to_rows(Cpu& call, const Scatter& scatter, const A* updates, A* out) {
  const int64_t count = scatter.count, width = scatter.width;
  std::vector<int64_t> targets(count), places(count);
  for (int64_t i = 0; i < count; ++i) targets[i] = places[i] = target_row(scatter.indices[i], scatter.rows);
  std::sort(targets.begin(), targets.end());
  targets.erase(std::unique(targets.begin(), targets.end()), targets.end());
  for (int64_t& place : places) place = std::lower_bound(targets.begin(), targets.end(), place) - targets.begin();

  const int64_t touched = targets.size();
  A* sums = call.scratch<A>(touched * width);
  add_by_row(call, Scatter{places.data(), count, touched, width}, updates, sums);
  call.parallel_for(touched, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      A* row = out + targets[i] * width;
      for (int64_t column = 0; column < width; ++column) row[column] += sums[i * width + column];
    }
  });
}

template void add_to_rows(Cpu&, const Scatter&, const float*, float*);
template void add_to_rows(Cpu&, const Scatter&, const double*, double*);

static const Registration<Cpu, IndexAdd> registration;

}  // namespace ort_ops
