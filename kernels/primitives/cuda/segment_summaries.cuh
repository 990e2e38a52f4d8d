// Merges summaries of pieces, such as their sums, into those of sequences: across the runs of a tile, and across the
// tiles of a long sequence. A summary has `none()` and `with(other)`, in either order.
#pragma once

#include "primitives/cuda/segment_tiles.cuh"

namespace ort_ops::cuda::ragged {

template <class Summary>
struct Pieces {
  Summary head, tail;
};

// For each run of a tile: the summary of its tail's sequence down to its last row, and with kBothWays that of its
// head's sequence up to its first row. A run is open above or below if that sequence leaves the tile there.
template <class Summary, bool kBothWays>
struct RunScan {
  static constexpr int kOpenAbove = 1, kOpenBelow = 2;

  Summary downs[kMostTileThreads], ups[kBothWays ? kMostTileThreads : 1];
  uint8_t openings[kMostTileThreads];

  // By doubling, until no sequence reaches further. For the whole block.
  template <class Tile, class Run>
  __device__ void fill(const Tile& tile, const Run& run, Pieces<Summary> pieces) {
    const int me = tile.thread;
    Summary down = pieces.tail, up = pieces.head;
    int open = run.cuts ? 0 : !run.starts * kOpenAbove | !run.ends * kOpenBelow;
#pragma unroll 1
    for (int distance = tile.pitch();; distance *= 2) {
      downs[me] = down, openings[me] = open;
      if constexpr (kBothWays) ups[me] = up;
      const bool looks_above = open & kOpenAbove && me >= distance;
      const bool looks_below = kBothWays && open & kOpenBelow && me + distance < tile.plan.threads;
      if (!__syncthreads_or(looks_above || looks_below)) break;
      if (looks_above) down = downs[me - distance].with(down), open &= openings[me - distance] | kOpenBelow;
      if (looks_below) up = up.with(ups[me + distance]), open &= openings[me + distance] | kOpenAbove;
      __syncthreads();
    }
  }
};

// As [tiles, width]: the summaries of the sequence that comes into each tile, and of the one that goes on from it.
template <class Summary>
struct Partials {
  Summary *heads, *tails;
};

constexpr int kLongThreads = 256, kLongSlabWidth = 32;

// The blocks for `summarise_long_sequence`: one for each slab at each multiple of kLongTiles tiles.
struct LongBlocks {
  explicit LongBlocks(const Tiling& plan)
      : slabs(ceil_div(plan.segments.width, kLongSlabWidth)),
        multiples((plan.tiles.value() - 1) / kLongTiles),
        count(multiples * slabs.value()) {}

  Divisor<int> slabs;
  int multiples, count;
};

// The blocks within one long sequence share out the slab's columns, and call `store(edge, column, summary)` for each.
template <class Summary, class Store>
__device__ __forceinline__ void summarise_long_sequence(const Tiling& plan, const Partials<Summary>& partials,
                                                        const LongBlocks& blocks, Store store) {
  __shared__ Summary totals[kLongThreads];
  int multiple = blockIdx.x;
  const int64_t width = plan.segments.width, first_column = int64_t{blocks.slabs.split(multiple)} * kLongSlabWidth;
  const Edge edge = plan.edges[(multiple + 1) * kLongTiles];
  if (!edge.is_long()) return;

  const int columns = lesser(width - first_column, kLongSlabWidth), rank = multiple - edge.first_tile / kLongTiles;
  const int helpers = edge.last_tile / kLongTiles - edge.first_tile / kLongTiles;
  const int lanes_log2 = 32 - __clz(ceil_div(columns, helpers) - 1), step = kLongThreads >> lanes_log2;
  if (rank << lanes_log2 >= columns) return;
  const int column = (rank << lanes_log2) + (threadIdx.x & ((1 << lanes_log2) - 1));
  const int64_t place = first_column + column;
  const bool stores = threadIdx.x >> lanes_log2 == 0 && column < columns;
  Summary total = stores ? partials.heads[edge.last_tile * width + place] : Summary::none();
#pragma unroll 1
  for (int first = edge.first_tile + (threadIdx.x >> lanes_log2); column < columns && first < edge.last_tile;
       first += kLoadsAtOnce * step) {
    Summary loaded[kLoadsAtOnce], subtotal = Summary::none();
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int tile = first + i * step;
      loaded[i] = tile < edge.last_tile ? partials.tails[tile * width + place] : Summary::none();
    }
#pragma unroll
    for (const Summary& each : loaded) subtotal = subtotal.with(each);
    total = total.with(subtotal);
  }
#pragma unroll 1
  for (int half = kLongThreads / 2; half >= 1 << lanes_log2; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) total = total.with(totals[threadIdx.x + half]);
  }
  if (stores) store(edge, place, total);
}

}  // namespace ort_ops::cuda::ragged
