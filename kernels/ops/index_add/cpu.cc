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

// A counting sort by target row. Calls `put(update, place)` for each, and returns the offsets of the rows' runs.
template <class Put>
const int64_t* sort_by_row(Cpu& call, const Scatter& scatter, const Put& put) {
  const auto [indices, count, rows, width] = scatter;
  // Counted one place late, so that each row's cursor ends up as the next row's offset.
  int64_t* offsets = call.scratch<int64_t>(rows + 2);
  int64_t* cursors = offsets + 1;
  std::fill_n(offsets, rows + 2, 0);
  for (int64_t i = 0; i < count; ++i) ++cursors[target_row(indices[i], rows) + 1];
  std::partial_sum(cursors, cursors + rows + 1, cursors);
  for (int64_t i = 0; i < count; ++i) put(i, cursors[target_row(indices[i], rows)]++);
  return offsets;
}

template <class T>
void add_by_row(Cpu& call, const Scatter& scatter, const T* updates, T* out) {
  constexpr int64_t kNarrowWidth = 4;
  const int64_t count = scatter.count, width = scatter.width;
  if (width <= kNarrowWidth) return add_in_turn(call, scatter, updates, out);

  T* sorted = call.scratch<T>(count * width);
  int64_t* places = call.scratch<int64_t>(count);
  const int64_t* offsets = sort_by_row(call, scatter, [&](int64_t update, int64_t place) { places[update] = place; });
  call.parallel_for(count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) std::copy_n(updates + i * width, width, sorted + places[i] * width);
  });
  sum_segments(call, Segments{offsets, scatter.rows, count, width}, sorted, out);
}

// Adds up halves, and halves of those, so that a long run does not drift. Each level takes a row of `spare`.
template <class T>
void add_run(const Picks& picks, int64_t begin, int64_t end, const T* table, int64_t width, Wide<T>* __restrict sums,
             Wide<T>* spare) {
  constexpr int64_t kShortRun = 128;
  if (end - begin > kShortRun) {
    add_run(picks, begin, (begin + end) / 2, table, width, sums, spare);
    add_run(picks, (begin + end) / 2, end, table, width, spare, spare + width);
    for (int64_t column = 0; column < width; ++column) sums[column] += spare[column];
    return;
  }
  std::fill_n(sums, width, 0);
  for (int64_t i = begin; i < end; ++i) {
    const T* row = table + picks.row(i) * width;
    for (int64_t column = 0; column < width; ++column) sums[column] += widen(row[column]);
  }
}

template <class T>
void sum_picked_rows(Cpu& call, const Segments& segments, const Picks& picks, const T* table, Wide<T>* out) {
  const int64_t *offsets = segments.offsets, width = segments.width;
  call.parallel_for(segments.count, width * (1 + segments.rows / segments.count), [&](int64_t begin, int64_t end) {
    std::vector<Wide<T>> spare(width * ceil_log2(segments.rows + 1));
    for (int64_t row = begin; row < end; ++row) {
      add_run(picks, offsets[row], offsets[row + 1], table, width, out + row * width, spare.data());
    }
  });
}

void sort_indices(Cpu& call, const Scatter& scatter, int64_t* order, int64_t* offsets) {
  const auto put = [&](int64_t update, int64_t place) { order[place] = update; };
  std::copy_n(sort_by_row(call, scatter, put), scatter.rows + 1, offsets);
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

static const Registration<Cpu, IndexAdd, SortIndices, GatherSum> registration;

}  // namespace ort_ops
