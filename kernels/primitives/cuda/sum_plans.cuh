// How the three summing kernels cut a layout into blocks. `pack_size` is elements in a pack, and `slots` the packs that
// a thread loads at once.
#pragma once

#include "primitives/cuda/fold.cuh"
#include "primitives/layout.h"

namespace ort_ops::cuda {

// For [n, post] with a short `post`: a block takes many whole runs.
struct ShortRunsPlan {
  static bool suits(const Layout& layout);
  ShortRunsPlan(const Layout& layout, int pack_size, int slots);

  int64_t blocks, runs;
  int runs_per_block, post;
  int merged_log2;  // neighbours in a pack that always belong to one run
};

// For a long `post` and little or no `pre`: a group of threads takes one run, or one piece of it.
struct LongRunsPlan {
  static bool suits(const Layout& layout, int pack_size);
  LongRunsPlan(const Layout& layout, int pack_size);

  int64_t blocks, parts, runs, post;
  Divisor<int64_t> pieces, n;
  int piece_size, lanes_log2;
};

// For the rest: a block steps down `pre` with a tile [rows, channels, piece], each thread keeping sums for its own
// places in the tile, and folds the tile at the end. A step moves by whole packs, so those places stay put.
struct TilePlan {
  TilePlan(const Layout& layout, int pack_size, int slots, int resident_blocks, bool writes);

  Layout layout;  // its rows may each be several of those given, and the last one short
  int64_t blocks, parts;
  Divisor<int> pieces, tiles, splits;  // blocks along post, n and pre
  int slabs;                           // above 1 if a tile holds several whole [pre, n, post]
  int rows, channels, piece, steps;
  int strips;  // contiguous stretches of a tile: `rows`, or 1 if it spans whole rows
  Divisor<int> packs_per_strip;
  Fold fold;
};

}  // namespace ort_ops::cuda
