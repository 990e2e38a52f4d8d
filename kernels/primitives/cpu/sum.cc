#include "primitives/cpu/sum.h"

#include <algorithm>

#include "primitives/cpu/add.h"

namespace ort_ops {
namespace cpu {
namespace {

constexpr int64_t kLongRun = 256;                       // from this `post` on, each run is summed by itself
constexpr int64_t kPieceSize = 1 << 16;                 // of a longer run
constexpr int kTileSize = 4096;                         // column sums kept at once
constexpr int64_t kFewestSteps = 16, kMostSteps = 128;  // trade scratch memory against rounding error
constexpr int64_t kEnoughUnits = 256;

template <class T>
void store(Sums<T> sums, int64_t begin, const Wide<T>* values, int count) {
  if (sums.wide) {
    std::copy_n(values, count, sums.wide + begin);
  } else {
    write(values, count, sums.rounded + begin, false);
  }
}

// Sums [slabs, rows, channels, post], which it overwrites, to [slabs, channels] from `begin` on.
template <class T>
void fold(Wide<T>* values, int slabs, int rows, int channels, int post, Sums<T> sums, int64_t begin) {
  alignas(64) Wide<T> totals[kTileSize];
  vectorized([&] {
    for (int slab = 0; slab < slabs; ++slab) {
      Wide<T>* first_row = values + slab * rows * channels * post;
      add_up_columns(first_row, rows, channels * post);
      add_up_rows(first_row, channels, post, totals + slab * channels);
    }
  });
  store(sums, begin, totals, slabs * channels);
}

template <class T>
void sum_slabs(const SumPlan& plan, int64_t unit, Terms<Wide<T>>& terms, Sums<T> sums) {
  const Layout& layout = plan.layout;
  const int64_t first = unit * plan.slabs, slab_size = layout.pre * layout.n * layout.post;
  const int slabs = lesser(plan.slabs, layout.outer - first), count = slabs * slab_size;
  const Wide<T>* values = terms.get(first * slab_size, count);
  Chunk<Wide<T>> chunk;
  if (layout.pre == 1) {
    vectorized([&] { add_up_rows(values, slabs, layout.post, chunk.values); });
    store(sums, first, chunk.values, slabs);
  } else {
    std::copy_n(values, count, chunk.values);
    fold(chunk.values, slabs, layout.pre, layout.n, layout.post, sums, first * layout.n);
  }
}

template <class T>
void sum_run(const SumPlan& plan, int64_t unit, Terms<Wide<T>>& terms, Sums<T> sums) {
  const Layout& layout = plan.layout;
  const int64_t run = unit / plan.pieces, piece = unit % plan.pieces;
  const int64_t begin = run * layout.post + piece * kPieceSize,
                end = lesser(begin + kPieceSize, (run + 1) * layout.post);
  double total = 0;
  for (int64_t i = begin, count; i < end; i += count) {
    // Chunks end on multiples of their size, so that outputs are written in whole cache lines.
    count = lesser(kChunkSize - i % kChunkSize, end - i);
    const Wide<T>* values = terms.get(i, count);
    vectorized([&] { total += add_up(values, count); });
  }
  sums.set((run / layout.n * plan.pieces + piece) * layout.n + run % layout.n, static_cast<Wide<T>>(total));
}

template <class T>
void sum_columns(const SumPlan& plan, int64_t unit, Terms<Wide<T>>& terms, Sums<T> sums) {
  const Layout& layout = plan.layout;
  const int64_t channel = unit % plan.tiles * plan.channels, part = unit / plan.tiles;
  const int64_t slab = part / plan.parts, first_row = part % plan.parts * plan.steps * plan.rows;
  const int64_t last_row = lesser(first_row + plan.steps * plan.rows, layout.pre);
  const int channels = lesser(plan.channels, layout.n - channel), width = channels * layout.post;

  alignas(64) Wide<T> tile[kTileSize];
  std::fill_n(tile, plan.rows * width, Wide<T>(0));
  for (int64_t row = first_row; row < last_row; row += plan.rows) {
    const int64_t begin = ((slab * layout.pre + row) * layout.n + channel) * layout.post;
    const int size = lesser(plan.rows, last_row - row) * width;
    for (int i = 0, count; i < size; i += count) {
      count = lesser(kChunkSize - (begin + i) % kChunkSize, size - i);
      const Wide<T>* values = terms.get(begin + i, count);
      vectorized([&] { add_into(tile + i, values, count); });
    }
  }
  fold(tile, 1, plan.rows, channels, layout.post, sums, part * layout.n + channel);
}

}  // namespace

SumPlan::SumPlan(const Layout& given) : layout(given) {
  // With nothing to sum across rows, each run is a slab of its own.
  if (layout.pre == 1) layout = {layout.small_size(), 1, 1, layout.post};
  const int64_t row_size = layout.n * layout.post, slab_size = layout.pre * row_size;
  if (slab_size <= kChunkSize) {
    method = Method::kSlabs;
    slabs = kChunkSize / slab_size;
    if (slabs > 32) slabs -= slabs % 32;  // whole cache lines
    units = ceil_div(layout.outer, slabs);
    unit_size = slabs * slab_size;
    parts = 1;
  } else if (layout.post >= kLongRun) {
    method = Method::kRows;
    pieces = ceil_div(layout.post, kPieceSize);
    units = layout.outer * layout.pre * layout.n * pieces;
    unit_size = lesser(layout.post, kPieceSize);
    parts = layout.pre * pieces;
  } else {
    method = Method::kColumns;
    tiles = ceil_div(layout.n, kTileSize / layout.post);
    channels = ceil_div(layout.n, tiles);
    // Narrow rows are read several at a time.
    rows = tiles == 1 ? std::clamp<int64_t>(kTileSize / 2 / row_size, 1, layout.pre) : 1;
    const int64_t tile_size = rows * channels * layout.post;
    steps = std::clamp(layout.large_size() / (tile_size * kEnoughUnits), kFewestSteps, kMostSteps);
    parts = ceil_div(layout.pre, steps * rows);
    units = layout.outer * parts * tiles;
    unit_size = lesser(steps, ceil_div(layout.pre, rows)) * tile_size;
  }
}

template <class T>
void sum_units(const SumPlan& plan, int64_t first, int64_t last, Terms<Wide<T>>& terms, Sums<T> sums) {
  const auto sum_unit = plan.method == SumPlan::Method::kSlabs  ? sum_slabs<T>
                        : plan.method == SumPlan::Method::kRows ? sum_run<T>
                                                                : sum_columns<T>;
  for (int64_t unit = first; unit < last; ++unit) sum_unit(plan, unit, terms, sums);
}

}  // namespace cpu

template <class T>
void add_parts(Cpu& call, const Layout& layout, const Wide<T>* parts, Sums<T> sums) {
  constexpr int kColumns = 128;
  const int64_t tiles = ceil_div(layout.n, kColumns);
  call.parallel_for(layout.outer * tiles, layout.pre * lesser(layout.n, kColumns), [&](int64_t first, int64_t last) {
    for (int64_t unit = first; unit < last; ++unit) {
      const int64_t slab = unit / tiles, column = unit % tiles * kColumns;
      const int count = lesser(kColumns, layout.n - column);
      Wide<T> totals[kColumns];
      cpu::vectorized([&] {
        double exact[kColumns];
        std::fill_n(exact, count, 0.0);
        for (int64_t part = 0; part < layout.pre; ++part) {
          const Wide<T>* values = parts + (slab * layout.pre + part) * layout.n + column;
          for (int i = 0; i < count; ++i) exact[i] += values[i];
        }
        std::copy_n(exact, count, totals);
      });
      cpu::store(sums, slab * layout.n + column, totals, count);
    }
  });
}

#define INSTANTIATE(T)                                                                                \
  template void cpu::sum_units(const cpu::SumPlan&, int64_t, int64_t, cpu::Terms<Wide<T>>&, Sums<T>); \
  template void add_parts(Cpu&, const Layout&, const Wide<T>*, Sums<T>);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
