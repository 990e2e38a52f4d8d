// An embedding's gradient. With so few updates, comparing each with all others sorts them sooner than a radix sort's
// launches would. The updates of one row form a run, and a warp adds a piece of a run for a tile of the columns.
#pragma once

#include "ops/index_add/operator.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/formula.cuh"

namespace ort_ops::cuda::few {

constexpr int64_t kMostUpdates = 8192;  // beyond which a radix sort is faster
constexpr int kSortThreads = 1024, kSortWarps = kSortThreads / kWarpSize;
constexpr int kRunWarps = kThreads / kWarpSize;
constexpr int kPieceSize = kWarpSize, kLaneColumns = 4, kTileWidth = kLaneColumns * kWarpSize;

// An update in sorted order. Its run is [begin, end).
struct alignas(16) Entry {
  int source, row, begin, end;
};

struct Work {
  const int64_t* indices;
  int count, rows, width, tiles;
  Entry* entries;
  int* finished;  // [pieces, tiles]: how many pieces are done of the long run that begins in that stretch

  __host__ __device__ int pieces() const { return ceil_div(count, kPieceSize); }
};

template <class T>
__device__ void fill(T* out, int64_t size, T value) {
  constexpr int kSize = kPackSize<T>;
  const int64_t thread = int64_t{blockIdx.x} * kSortThreads + threadIdx.x, threads = int64_t{gridDim.x} * kSortThreads;
  const int64_t packs = is_aligned(out) ? size / kSize : 0;
  const Pack<T> pack = Pack<T>::splat(value);
  for (int64_t i = thread; i < packs; i += threads) pack.store(out + i * kSize);
  for (int64_t i = packs * kSize + thread; i < size; i += threads) out[i] = value;
}

__device__ inline int warp_total(int value) {
  for (int distance = kWarpSize / 2; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <class T>
__global__ void __launch_bounds__(kSortThreads) sort_and_clear(Work work, bool clear, T* out) {
  extern __shared__ int targets[];
  bool is_bad = false;
#pragma unroll 4
  for (int i = threadIdx.x; i < work.count; i += kSortThreads) {
    targets[i] = target_row(work.indices[i], work.rows);
    is_bad |= targets[i] == work.rows;
  }
  is_bad = __syncthreads_or(is_bad);
  if (clear || is_bad) fill(out, int64_t{work.rows} * work.width, narrow<T>(is_bad ? not_a_number<Wide<T>>() : 0));
  for (int64_t i = blockIdx.x * kSortThreads + threadIdx.x; i < int64_t{work.pieces()} * work.tiles;
       i += gridDim.x * kSortThreads) {
    work.finished[i] = 0;
  }

  const int source = blockIdx.x * kSortWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (source >= work.count) return;
  const int row = targets[source];
  int lower = 0, higher = 0, i = lane;
  const auto compare_until = [&](int stop) {
  // Sign bits take fewer instructions than comparisons, and this loop is most of the work.
#pragma unroll 8
    for (; i < stop; i += kWarpSize) {
      lower += unsigned(targets[i] - row) >> 31;
      higher += unsigned(row - targets[i]) >> 31;
    }
  };
  compare_until(source);
  const int other_before = warp_total(lower + higher);
  compare_until(work.count);
  const int begin = warp_total(lower), end = work.count - warp_total(higher), place = begin + source - other_before;
  if (lane == 0) work.entries[place] = {source, row, begin, is_bad ? begin : end};
}

// Adds the rows from `first` up to `count` to a lane's columns of a tile, with many loads in flight.
template <int kRowsAtOnce, class A, class Load>
__device__ __forceinline__ void add_rows(int first, int count, Load load, A (&totals)[kLaneColumns]) {
#pragma unroll 1
  for (; first + kRowsAtOnce <= count; first += kRowsAtOnce) {
    A values[kRowsAtOnce][kLaneColumns];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) values[i][j] = load(first + i, j * kWarpSize + threadIdx.x % kWarpSize);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) totals[j] += values[i][j];
    }
  }
  if constexpr (kRowsAtOnce > 1) add_rows<1>(first, count, load, totals);
}

// Of the warps that share a long run, the last to finish adds up their partial sums, always in the same order.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    add_runs(Work work, const T* updates, Wide<T>* parts, bool clear, T* out) {
  using A = Wide<T>;
  constexpr int kRowsAtOnce = sizeof(A) == 4 ? 8 : 4;
  const int lane = threadIdx.x % kWarpSize, tile = blockIdx.x % work.tiles;
  const int place = blockIdx.x / work.tiles * kRunWarps + threadIdx.x / kWarpSize;
  if (place >= work.count) return;
  const Entry entry = work.entries[place];
  const int source = work.entries[lesser(place + lane, work.count - 1)].source;
  if (place >= entry.end || (place - entry.begin) % kPieceSize) return;
  const int column = tile * kTileWidth, width = work.width - column;
  A totals[kLaneColumns] = {};
  const auto update = [&](int i, int at) -> A {
    const T* row = updates + int64_t{__shfl_sync(kAllLanes, source, i)} * work.width + column;
    return at < width ? widen(row[at]) : 0;
  };
  add_rows<kRowsAtOnce>(0, lesser(kPieceSize, entry.end - place), update, totals);

  const int pieces = ceil_div(entry.end - entry.begin, kPieceSize);
  if (pieces > 1) {
    // In a stretch of kPieceSize places, at most one long run has its first piece, and one has a later piece.
    const int64_t stretch = entry.begin / kPieceSize;
    const auto part = [&](int piece) {
      return parts + ((2 * (stretch + piece) + (piece == 0)) * work.tiles + tile) * kTileWidth;
    };
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      part((place - entry.begin) / kPieceSize)[j * kWarpSize + lane] = totals[j];
      totals[j] = 0;
    }
    __threadfence();
    __syncwarp();
    const int finished = lane == 0 ? atomicAdd(work.finished + stretch * work.tiles + tile, 1) + 1 : 0;
    if (__shfl_sync(kAllLanes, finished, 0) < pieces) return;
    __threadfence();
    add_rows<kRowsAtOnce>(0, pieces, [&](int piece, int at) { return __ldcg(part(piece) + at); }, totals);
  }
  T* row = out + int64_t{entry.row} * work.width + column;
#pragma unroll
  for (int j = 0; j < kLaneColumns; ++j) {
    const int at = j * kWarpSize + lane;
    if (at < width) row[at] = narrow<T>(clear ? totals[j] : totals[j] + widen(row[at]));
  }
}

// Adds up to kMostUpdates updates in two launches: to zeros if `clear`, or else to what `out` holds.
template <class T>
void add_updates(Cuda& call, const Scatter& scatter, const T* updates, bool clear, T* out) {
  Work work{scatter.indices, int(scatter.count), int(scatter.rows), int(scatter.width),
            int(ceil_div(scatter.width, kTileWidth))};
  const int64_t stretches = int64_t{work.pieces()} * work.tiles;
  work.entries = call.scratch<Entry>(work.count);
  work.finished = call.scratch<int>(stretches);
  Wide<T>* parts = call.scratch<Wide<T>>(2 * stretches * kTileWidth);
  const int64_t clearing =
      lesser(ceil_div(scatter.rows * scatter.width, kSortThreads * kPackSize<T>), Cuda::processors());
  call.launch_with_shared(sort_and_clear<T>, greater(ceil_div(work.count, kSortWarps), clear ? clearing : 1),
                          kSortThreads, work.count * sizeof(int), work, clear, out);
  call.launch(add_runs<T>, ceil_div(scatter.count, kRunWarps) * work.tiles, kThreads, work, updates, parts, clear, out);
}

}  // namespace ort_ops::cuda::few
