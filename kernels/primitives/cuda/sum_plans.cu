#include "primitives/cuda/sum_plans.cuh"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "primitives/cuda/formula.cuh"

namespace ort_ops::cuda {
namespace {

constexpr int kShortRun = 128;     // the longest `post` that counts as short
constexpr int kLongRunPacks = 64;  // the shortest that is summed by itself though `pre` is above 1
constexpr int kShallowPre = 1024;  // the most partial sums that such runs may leave for one result
constexpr int kPacksPerLane = 4;
constexpr int kMostPacksPerLane = 8;
constexpr int kFewestSteps = 4;
constexpr int kMostSteps = 64;
constexpr int kMostWritingSteps = 8;  // blocks that drift apart write to memory less efficiently
constexpr int kMostRows = 16;
constexpr int kFewestSplitRows = 64;  // keeps partial sums to a few percent of the input

// One way to shape a TilePlan's tile.
struct Tile {
  int64_t rows, strips, slabs = 1, channels, piece;
  int64_t tiles = 1, pieces = 1, steps = 1, splits = 1;

  int64_t blocks(const Layout& layout) const { return ceil_div(layout.outer, slabs) * splits * tiles * pieces; }

  // Blocks that step for long should fill the GPU a whole number of times, or the last few would have it to themselves.
  void choose_steps(const Layout& layout, int64_t resident_blocks, int most_steps) {
    const int64_t depth = ceil_div(layout.pre, rows), unsplit_blocks = blocks(layout);
    const int64_t waves = ceil_div(unsplit_blocks * depth, resident_blocks * most_steps);
    splits = greater(waves * resident_blocks / unsplit_blocks, ceil_div(depth, 2 * kMostSteps));
    steps = lesser(greater(ceil_div(depth, splits), greater(kFewestSteps, kFewestSplitRows / rows / piece)), depth);
    splits = ceil_div(depth, steps);
  }

  // In units of one block's step. Folding costs about as much as a step, and partial sums are written and read again.
  double cost(const Layout& layout, int64_t capacity, int64_t resident_blocks) const {
    const int64_t parts = splits * pieces;
    const double partial_sums = parts > 1 ? resident_blocks + 16.0 * parts * layout.small_size() / capacity : 0;
    return ceil_div(blocks(layout), resident_blocks) * resident_blocks * (steps + 1.0) + partial_sums;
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
  return tile;
}

// How many rows to treat as one, so that strips are whole cache lines; neighbouring blocks would otherwise both fetch
// the lines between them. The rows' sums are then added up with the other partial sums. Narrow rows need no strips.
int64_t rows_to_join(const Layout& layout, int pack_size, int packs) {
  const int64_t row_size = layout.n * layout.post;
  if (layout.outer > 1 || row_size * kMostRows <= packs * pack_size) return 1;
  int64_t rows = 8 * pack_size / std::gcd(row_size, 8 * pack_size);
  while (rows > 1 && layout.pre < rows * 4 * kFewestSplitRows) rows /= 2;
  return rows;
}

Tile best_tile(const Layout& layout, int pack_size, int packs, int resident_blocks, int most_steps) {
  const int64_t capacity = packs * pack_size, row_size = layout.n * layout.post;
  // Stepping by a multiple of this many rows moves by whole packs.
  const int64_t period = pack_size / std::gcd(row_size, pack_size);
  const int64_t slab_size = layout.pre * row_size;
  const int64_t room = layout.outer == 1 || slab_size % pack_size == 0 ? capacity : capacity - pack_size;
  if (slab_size <= room) return {layout.pre, 1, lesser(room / slab_size, layout.outer), layout.n, layout.post};

  Tile best{};
  double least_cost = INFINITY;
  const auto consider = [&](Tile tile) {
    tile.choose_steps(layout, resident_blocks, most_steps);
    const double cost = tile.cost(layout, capacity, resident_blocks);
    if (cost < least_cost) best = tile, least_cost = cost;
  };
  consider(strided_tile(layout, period, pack_size, packs));
  for (int64_t rows = 2 * period; rows <= lesser(kMostRows, layout.pre); rows *= 2) {
    consider(strided_tile(layout, rows, pack_size, packs));
  }
  if (layout.pre <= kMostRows) consider(strided_tile(layout, layout.pre, pack_size, packs));
  if (period * row_size <= room) consider({room / (period * row_size) * period, 1, 1, layout.n, layout.post});
  return best;
}

}  // namespace

bool ShortRunsPlan::suits(const Layout& layout) { return layout.pre == 1 && layout.post <= kShortRun; }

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

TilePlan::TilePlan(const Layout& given, int pack_size, int slots, int resident_blocks, bool writes) {
  // Joined rows put a tile's strips far apart, which costs stores more than it saves.
  const int64_t joined = writes ? 1 : rows_to_join(given, pack_size, kThreads * slots);
  layout = {given.outer, ceil_div(given.pre, joined), given.n * joined, given.post};
  const Tile tile =
      best_tile(layout, pack_size, kThreads * slots, resident_blocks, writes ? kMostWritingSteps : kMostSteps);
  blocks = tile.blocks(layout);
  parts = tile.splits * tile.pieces * joined;
  pieces = tile.pieces, tiles = tile.tiles, splits = tile.splits;
  slabs = tile.slabs, rows = tile.rows, channels = tile.channels, piece = tile.piece, steps = tile.steps;
  strips = tile.strips;
  packs_per_strip = kThreads * slots / strips;
  fold = Fold(kThreads, slabs, rows, channels, piece, rows * channels * piece);
}

}  // namespace ort_ops::cuda
