// Gives each piece of a run the summary of its whole sequence, such as its sum, while the tile is still on the chip.
//
// Runs exchange summaries in shared memory. Tiles publish those of the sequences that cross their edges, and wait a
// little for their neighbours'. A tile is put off to a second launch if it has part of a long sequence, which
// `summarise_long_sequences` sees to in between, or if it waited in vain. So nothing depends on how blocks are
// scheduled, and since summaries merge in the same order either way, neither do the bits.
//
// A summary has `none()` and `with(other)`, in either order, and is made of words the size of a value.
#pragma once

#include "common/cuda/segment_tiles.cuh"

namespace ort_ops::cuda {

// A sequence is long if its first and last tile are at least this far apart.
constexpr int kLongTiles = 16;
constexpr int kMostPolls = 100;
constexpr int kCollectors = 4;  // threads that fetch a column's summaries from each side

// In scratch memory that starts with all bits set, which stands for "not yet".
template <class Summary>
struct Exchange {
  Summary *heads, *tails;  // [tiles, width]: of the sequence that comes into each tile, and that goes on from it
  Summary* wholes;         // [tiles / kLongTiles, width]: of a long sequence, at the first such multiple after its start
  int* put_off;            // how many jobs, less one, and then which
};

template <class Summary>
struct Pieces {
  Summary head, tail;
};

template <class A>
using Word = std::conditional_t<sizeof(A) == 8, uint64_t, uint32_t>;

template <class A, class Summary>
struct Words {
  Word<A> words[sizeof(Summary) / sizeof(A)];
};

template <class A, class Summary>
__device__ __forceinline__ void publish(Summary summary, Summary* place) {
  const auto bits = bit_cast<Words<A, Summary>>(summary);
#pragma unroll
  for (int i = 0; i < sizeof(Summary) / sizeof(A); ++i) reinterpret_cast<volatile Word<A>*>(place)[i] = bits.words[i];
}

// Each word shows for itself whether it has come, so no fence is needed. A NaN that looks like "not yet" only costs time.
template <class A, class Summary>
__device__ __forceinline__ Summary await(const Summary* place, int& polls_left) {
  Words<A, Summary> bits;
  bool is_blank;
  do {
    is_blank = false;
#pragma unroll
    for (int i = 0; i < sizeof(Summary) / sizeof(A); ++i) {
      bits.words[i] = reinterpret_cast<const volatile Word<A>*>(place)[i];
      is_blank |= bits.words[i] == ~Word<A>{0};
    }
  } while (is_blank && --polls_left > 0);
  return bit_cast<Summary>(bits);
}

// The sequence that crosses one edge of a tile, if any.
struct Crossing {
  int first_tile = 0, last_tile = 0;

  Crossing() = default;
  __device__ Crossing(const Tiling& plan, Bounds bounds, int64_t edge) {
    if (bounds.begin < edge && edge < bounds.end) {
      first_tile = plan.tile_of.quotient(bounds.begin), last_tile = plan.tile_of.quotient(bounds.end - 1);
    }
  }

  __device__ explicit operator bool() const { return first_tile < last_tile; }
  __device__ bool is_long() const { return last_tile - first_tile >= kLongTiles; }
  __device__ int whole_index() const { return first_tile / kLongTiles; }
};

// Replaces the summaries of the pieces by those of their sequences, and returns false if the tile must be put off.
// Without kBothWays, only pieces in which a sequence ends get a true result. For the whole block.
template <bool kBothWays, class Tile, class Run, class Summary>
__device__ __forceinline__ bool join(const Tile& tile, const Run& run, Crossing before, Crossing after,
                                     const Exchange<Summary>& exchange, bool is_second, Pieces<Summary>& pieces) {
  using A = typename Tile::A;
  constexpr int kClosedAbove = 1, kClosedBelow = 2;
  __shared__ Summary downs[kMostTileThreads], ups[kBothWays ? kMostTileThreads : 1];
  __shared__ Summary collected[kBothWays ? kMostTileThreads : kMostTileThreads / 2];
  __shared__ uint8_t closures[kMostTileThreads];
  const int me = threadIdx.x, pitch = tile.pitch(), threads = tile.plan.threads;
  const int64_t width = tile.plan.segments.width;

  // Scans by doubling. `down` grows to all of the tail's sequence above it in the tile, and `up` to the head's below.
  Summary down = pieces.tail, up = pieces.head;
  int closed = (run.cuts || run.starts) * kClosedAbove | (run.cuts || run.ends) * kClosedBelow;
#pragma unroll 1
  for (int distance = pitch;; distance *= 2) {
    downs[me] = down, closures[me] = closed;
    if constexpr (kBothWays) ups[me] = up;
    const bool looks_above = !(closed & kClosedAbove) && me >= distance;
    const bool looks_below = kBothWays && !(closed & kClosedBelow) && me + distance < threads;
    if (!__syncthreads_or(looks_above || looks_below)) break;
    if (looks_above) down = downs[me - distance].with(down), closed |= closures[me - distance] & kClosedAbove;
    if (looks_below) up = up.with(ups[me + distance]), closed |= closures[me + distance] & kClosedBelow;
    __syncthreads();
  }

  const bool is_top = me < pitch, is_bottom = me + pitch >= threads, has_column = tile.column < tile.columns;
  if (!is_second && has_column) {
    if (kBothWays && is_top && before) publish<A>(up, exchange.heads + tile.place_in(tile.index));
    if (is_bottom && after) publish<A>(down, exchange.tails + tile.place_in(tile.index));
  }
  if (!kBothWays) {
    after = {};
    if (before.last_tile > tile.index) before = {};
  }
  if (!is_second && (before.is_long() || after.is_long())) return false;

  const int earlier = !before ? 0 : before.is_long() ? 1 : tile.index - before.first_tile;
  const int later = !after ? 0 : after.is_long() ? 1 : after.last_tile - tile.index;
  if (earlier + later > 0) {
    const bool looks_back = tile.run < kCollectors;
    const Crossing crossing = looks_back ? before : after;
    const int count = !has_column || tile.run >= 2 * kCollectors ? 0 : looks_back ? earlier : later;
    const Summary* source = crossing.is_long() ? exchange.wholes + tile.place_in(crossing.whole_index())
                            : looks_back       ? exchange.tails + tile.place_in(crossing.first_tile)
                                               : exchange.heads + tile.place_in(tile.index + 1);
    int polls_left = is_second ? 0 : kMostPolls;
    Summary total = Summary::none();
#pragma unroll 1
    for (int i = tile.run % kCollectors; i < count; i += kCollectors) {
      total = total.with(await<A>(source + i * width, polls_left));
    }
    if (tile.run % kCollectors < count) collected[me] = total;
    if (__syncthreads_or(!is_second && polls_left <= 0)) return false;
  }

  const auto with_collected = [&](Summary summary, int first, int count) {
#pragma unroll 1
    for (int i = first; i < first + lesser(count, kCollectors); ++i) {
      summary = summary.with(collected[i * pitch + tile.column]);
    }
    return summary;
  };
  const bool from_outside = !run.starts && (is_top || !(closures[me - pitch] & kClosedAbove)) && has_column;
  Summary head = run.starts || is_top ? pieces.head : downs[me - pitch].with(pieces.head);
  if (from_outside) head = with_collected(kBothWays && before.is_long() ? Summary::none() : head, 0, earlier);
  Summary tail = run.cuts ? pieces.tail : head;
  if (kBothWays && !run.ends && !(from_outside && before.is_long() && !run.cuts)) {
    if (!is_bottom) tail = tail.with(ups[me + pitch]);
    if ((is_bottom || !(closures[me + pitch] & kClosedBelow)) && has_column) {
      tail = with_collected(after.is_long() ? Summary::none() : tail, kCollectors, later);
    }
  }
  pieces = {run.cuts ? head : tail, tail};
  return true;
}

constexpr int kLongThreads = 256, kLongSlabWidth = 32;

// A block for each multiple of kLongTiles tiles, and each slab. Those within one sequence share out the slab's columns.
// Without `exchange.heads`, the sequence's last tile is left out.
template <class Summary>
__global__ void __launch_bounds__(kLongThreads)
    summarise_long_sequences(Tiling plan, Exchange<Summary> exchange, Divisor<int> slabs) {
  __shared__ Summary totals[kLongThreads];
  int index = blockIdx.x;
  const int64_t width = plan.segments.width, first_column = int64_t{slabs.split(index)} * kLongSlabWidth;
  const int tile = (index + 1) * kLongTiles;
  if (plan.segments.count == 0) return;
  const int64_t* offsets = plan.segments.offsets + plan.first_sequences[tile];
  if (offsets[0] < 0 || offsets[1] > plan.segments.rows) return;
  const Crossing crossing(plan, {offsets[0], offsets[1]}, int64_t{tile} * plan.tile_rows);
  if (!crossing.is_long()) return;

  const int columns = lesser(width - first_column, kLongSlabWidth);
  const int blocks = crossing.last_tile / kLongTiles - crossing.whole_index();
  const int lanes_log2 = 32 - __clz(ceil_div(columns, blocks) - 1), step = kLongThreads >> lanes_log2;
  const int column = ((index - crossing.whole_index()) << lanes_log2) + (threadIdx.x & ((1 << lanes_log2) - 1));
  if ((index - crossing.whole_index()) << lanes_log2 >= columns) return;
  const int64_t place = first_column + column;
  Summary total = Summary::none();
#pragma unroll 1
  for (int first = crossing.first_tile + (threadIdx.x >> lanes_log2); column < columns && first < crossing.last_tile;
       first += kLoadsAtOnce * step) {
    Summary loaded[kLoadsAtOnce], subtotal = Summary::none();
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int other = first + i * step;
      loaded[i] = other < crossing.last_tile ? exchange.tails[other * width + place] : Summary::none();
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
  if (threadIdx.x >> lanes_log2 > 0 || column >= columns) return;
  if (exchange.heads) total = total.with(exchange.heads[crossing.last_tile * width + place]);
  exchange.wholes[crossing.whole_index() * width + place] = total;
}

}  // namespace ort_ops::cuda
