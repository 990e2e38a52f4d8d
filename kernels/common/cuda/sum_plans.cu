#include "common/cuda/sum_plans.cuh"

#include <algorithm>
#include <numeric>

#include "common/cuda/formula.cuh"

namespace ort_ops::cuda {
namespace {

constexpr int kShortRunPacks = 16;  // the longest `post` that counts as short
constexpr int kLongRunPacks = 64;   // the shortest that is summed by itself though `pre` is above 1
constexpr int kShallowPre = 8;
constexpr int kPacksPerLane = 4;
constexpr int kMostPacksPerLane = 16;
constexpr int kEnoughBlocks = 2048;
constexpr int kFewestSteps = 4;
constexpr int kMostSteps = 32;
constexpr int kMostRows = 16;

// One way to shape a TilePlan's tile.
struct Tile {
  int64_t rows, strips, slabs = 1, channels, piece;
  int64_t tiles = 1, pieces = 1, steps = 1, splits = 1;

  int64_t blocks(const Layout& layout) const { return ceil_div(layout.outer, slabs) * splits * tiles * pieces; }

  void choose_steps(const Layout& layout) {
    const int64_t depth = ceil_div(layout.pre, rows);
    const int64_t wanted = std::clamp<int64_t>(blocks(layout) * depth / kEnoughBlocks, kFewestSteps, kMostSteps);
    // Shallow sums are not split: their partial sums would rival the input in size.
    splits = layout.pre <= 8 * kMostRows && depth <= 2 * kMostSteps && rows < kMostRows ? 1 : ceil_div(depth, wanted);
    steps = ceil_div(depth, splits);
  }

  // In units of one block's step. Folding costs about as much as a step, and partial sums are written and read again.
  double cost(const Layout& layout, int64_t capacity) const {
    const int64_t parts = splits * pieces, resident_blocks = kEnoughBlocks / 4;
    const double partial_sums = parts > 1 ? resident_blocks + 16.0 * parts * layout.small_size() / capacity : 0;
    return greater(blocks(layout), resident_blocks) * (steps + 1.0) + partial_sums;
  }
};

// A tile of `rows` separate strips, each of whole channels or a piece of one.
Tile strided_tile(const Layout& layout, int64_t rows, int pack_size, int packs) {
  Tile tile{rows, rows};
  const bool rows_aligned = layout.n * layout.post % pack_size == 0;
  const int64_t room = packs / rows * pack_size, aligned_channels = pack_size / std::gcd(layout.post, pack_size);
  const int64_t room_if_unaligned = room - pack_size;
  const auto share_evenly = [](int64_t size, int64_t most, int64_t multiple) {
    return ceil_div(ceil_div(size, ceil_div(size, most / multiple * multiple)), multiple) * multiple;
  };
  tile.piece = layout.post;
  if (rows_aligned && aligned_channels * layout.post <= room) {
    tile.channels = share_evenly(layout.n, room / layout.post, aligned_channels);
  } else if (layout.post <= room_if_unaligned) {
    tile.channels = share_evenly(layout.n, room_if_unaligned / layout.post, 1);
  } else {
    tile.channels = 1;
    tile.piece = share_evenly(layout.post, aligned_channels == 1 ? room : room_if_unaligned, pack_size);
  }
  tile.tiles = ceil_div(layout.n, tile.channels);
  tile.pieces = ceil_div(layout.post, tile.piece);
  tile.choose_steps(layout);
  return tile;
}

Tile best_tile(const Layout& layout, int pack_size, int packs) {
  const int64_t capacity = packs * pack_size, row_size = layout.n * layout.post;
  // Stepping by a multiple of this many rows moves by whole packs.
  const int64_t period = pack_size / std::gcd(row_size, pack_size);
  const int64_t slab_size = layout.pre * row_size;
  const int64_t room = layout.outer == 1 || slab_size % pack_size == 0 ? capacity : capacity - pack_size;
  if (slab_size <= room) return {layout.pre, 1, lesser(room / slab_size, layout.outer), layout.n, layout.post};

  Tile best = strided_tile(layout, period, pack_size, packs);
  const auto consider = [&](const Tile& tile) {
    if (tile.cost(layout, capacity) < best.cost(layout, capacity)) best = tile;
  };
  for (int64_t rows = 2 * period; rows <= lesser(kMostRows, layout.pre); rows *= 2) {
    consider(strided_tile(layout, rows, pack_size, packs));
  }
  if (layout.pre <= kMostRows) consider(strided_tile(layout, layout.pre, pack_size, packs));
  if (period * row_size <= room) {
    Tile whole_rows{room / (period * row_size) * period, 1, 1, layout.n, layout.post};
    whole_rows.choose_steps(layout);
    consider(whole_rows);
  }
  return best;
}

}  // namespace

bool ShortRunsPlan::suits(const Layout& layout, int pack_size) {
  return layout.pre == 1 && layout.post <= kShortRunPacks * pack_size;
}

ShortRunsPlan::ShortRunsPlan(const Layout& layout, int pack_size, int slots)
    : runs(layout.small_size()), post(layout.post), merged_log2(floor_log2(std::gcd(post, pack_size))) {
  const int aligned_runs = pack_size >> merged_log2;
  runs_per_block = kThreads * slots * pack_size / (post * aligned_runs) * aligned_runs;
  blocks = ceil_div(runs, runs_per_block);
}

bool LongRunsPlan::suits(const Layout& layout, int pack_size) {
  return layout.pre == 1 || (layout.pre <= kShallowPre && layout.post >= kLongRunPacks * pack_size);
}

LongRunsPlan::LongRunsPlan(const Layout& layout, int pack_size)
    : runs(layout.outer * layout.pre * layout.n), post(layout.post), n(layout.n) {
  const int64_t packs = ceil_div(post, pack_size);
  pieces = ceil_div(packs, kThreads * kMostPacksPerLane);
  piece_size = ceil_div(packs, pieces.value()) * pack_size;
  lanes_log2 = floor_log2(std::clamp<int64_t>(packs / kPacksPerLane, 1, kThreads));
  parts = layout.pre * pieces.value();
  blocks = ceil_div(runs * pieces.value(), kThreads >> lanes_log2);
}

TilePlan::TilePlan(const Layout& layout, int pack_size, int slots) : layout(layout) {
  const Tile tile = best_tile(layout, pack_size, kThreads * slots);
  blocks = tile.blocks(layout);
  parts = tile.splits * tile.pieces;
  pieces = tile.pieces, tiles = tile.tiles, splits = tile.splits;
  slabs = tile.slabs, rows = tile.rows, channels = tile.channels, piece = tile.piece, steps = tile.steps;
  strips = tile.strips;
  packs_per_strip = kThreads * slots / strips;
  fold = Fold(kThreads, slabs, rows, channels, piece, rows * channels * piece);
}

}  // namespace ort_ops::cuda
