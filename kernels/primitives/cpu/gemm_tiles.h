// The innermost step of a matrix product: a tile that stays in registers.
#pragma once

#include "primitives/cpu/gemm.h"

namespace ort_ops::cpu {

constexpr int kTileRows = 6;

// Terms summed in registers at a time. It fixes the order of additions, so it is the same on every processor.
template <class A>
constexpr int kBlockDepth = 1024 / sizeof(A);

// Memory that a tile fetches into the cache while it works: kAheadRuns runs of kAheadBytes, `step` bytes apart.
struct Ahead {
  uintptr_t address;
  int64_t step;
};

constexpr int kAheadRuns = 16, kAheadBytes = 256;

template <class A>
struct Tile {
  int rows, columns, depth;
  const A* left;
  int64_t row_step, depth_step;  // of `left`
  const A* right;                // [depth, width], where the columns past `columns` are readable
  Product<A> out;
  Ahead ahead[2];
};

template <class A>
struct TileKernel {
  int width;  // the most columns in a tile
  void (*multiply)(const Tile<A>&);
};

// The best that this processor runs.
template <class A>
TileKernel<A> tile_kernel();

}  // namespace ort_ops::cpu
