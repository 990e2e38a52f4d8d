// Cuts ragged rows into equal tiles, whatever the lengths are. A block holds one tile in shared memory, and each of its
// threads walks down a run of rows in one column, told by a bit mask where sequences end. So every thread does the same
// work for a giant sequence as for tiny ones.
//
// Tiles hold wide values, so one kernel serves float32 and both half types.
#pragma once

#include "common/cuda/device.cuh"
#include "common/cuda/offsets.cuh"

namespace ort_ops::cuda {

constexpr int kMostTileThreads = 320;

// The rows in a run. With 33, neighbouring threads use neighbouring banks of shared memory at every width.
template <class A, int kInputs = 1>
constexpr int kRunRows = sizeof(A) == 8 ? 9 : 32 / kInputs + 1;

// Wide rows are also cut into slabs of columns. A job is one slab of one tile.
struct Tiling {
  Tiling(const Segments& segments, ElementType type, int run_rows, std::initializer_list<const void*> tensors);

  // Queues the search for `first_sequences`, and sets all bits of `words` 64-bit words at `blank`.
  void prepare(Cuda& call, int64_t* blank = nullptr, int64_t words = 0);

  // For `inputs` tiles of values, and the marks.
  int shared_bytes(int inputs) const;

  Segments segments;
  ElementType type;
  Divisor<int> pitch;  // columns in a slab
  int runs, threads, tile_rows;
  Divisor<int64_t> tile_of;  // a row
  // Jobs go through all tiles for a band of slabs at a time, which keeps the tiles of a sequence close in time.
  Divisor<int> tiles, band_slabs;
  int64_t jobs;
  bool in_packs;
  int ahead;
  const int64_t* first_sequences = nullptr;  // of each tile, and then the number of sequences; null for a lone tile
};

// Calls `body(T{})` for the type that the tensors have.
template <class A, class Body>
__device__ __forceinline__ void with_type(ElementType type, Body body) {
  if (sizeof(A) == 8 || type == ElementType::kFloat32) {
    body(A{});
  } else if constexpr (sizeof(A) == 4) {
    type == ElementType::kFloat16 ? body(Float16{}) : body(BFloat16{});
  }
}

// One thread's rows. Sequences cut them into pieces: the first is the head and the last the tail, which may be the same.
template <class A, int kRows>
struct Run {
  A* values;
  int pitch;
  uint32_t cuts;      // bit i: a sequence ends at row i, which is not the run's last
  bool starts, ends;  // whether a sequence does, at the first and the last row

  __device__ A& operator[](int row) const { return values[row * pitch]; }
  // For each walk down the run. Otherwise the compiler keeps every row's address and bit in a register between walks.
  __device__ Run afresh() const {
    Run copy = *this;
    asm volatile("" : "+r"(copy.pitch), "+r"(copy.cuts));
    return copy;
  }

  __device__ bool piece_ends_at(int row) const { return row == kRows - 1 || cuts & 1u << row; }
  __device__ bool piece_starts_at(int row) const { return row == 0 || cuts & 1u << (row - 1); }
  __device__ int head_end() const { return cuts ? __ffs(cuts) - 1 : kRows - 1; }
  __device__ int tail_start() const { return 32 - __clz(cuts); }
};

// The rows of a sequence.
struct Bounds {
  int64_t begin, end;
};

template <class Value, int kRunRows>
struct Tile {
  using A = Value;
  static constexpr int kRows = kRunRows;
  static constexpr int kMarkPitch = kRows + 3;  // an odd number of words

  const Tiling& plan;
  int index, rows, columns;
  int run, column;  // this thread's
  int64_t first_row, first_column;
  int64_t first, next;  // the sequences that the first row of this tile and of the next belong to
  A* values;
  uint8_t* marks;  // for each row, whether it is the last of a sequence

  __device__ Tile(const Tiling& plan, int job, int inputs) : plan(plan), run(threadIdx.x) {
    extern __shared__ uint4 tile_memory[];
    const int slab = plan.band_slabs.split(job);
    index = plan.tiles.split(job);
    column = plan.pitch.split(run);
    first_row = int64_t{index} * plan.tile_rows;
    first_column = (int64_t{job} * plan.band_slabs.value() + slab) * pitch();
    rows = lesser(plan.segments.rows - first_row, plan.tile_rows);
    columns = lesser(plan.segments.width - first_column, pitch());
    first = plan.first_sequences ? plan.first_sequences[index] : 0;
    next = plan.first_sequences ? plan.first_sequences[index + 1] : plan.segments.count;
    values = reinterpret_cast<A*>(tile_memory);
    marks = reinterpret_cast<uint8_t*>(values + inputs * size());
  }

  __device__ int pitch() const { return plan.pitch.value(); }
  __device__ int size() const { return plan.threads * kRows; }
  __device__ int64_t end_row() const { return first_row + rows; }
  __device__ int64_t last() const { return lesser(next, plan.segments.count - 1); }

  // Where this thread's column is in a row of a tensor, and in a row of the tile.
  __device__ int64_t place_in(int64_t row) const { return row * plan.segments.width + first_column + column; }
  __device__ A& at(int row) const { return values[row * pitch() + column]; }

  __device__ Bounds bounds_of(int64_t sequence) const {
    return {__ldg(plan.segments.offsets + sequence), __ldg(plan.segments.offsets + sequence + 1)};
  }

  // Marks where sequences end, and returns this thread's part of whether the offsets are good. Between them the tiles
  // check every offset, since even among bad ones a later row never finds an earlier sequence. For the whole block.
  __device__ bool mark() const {
    constexpr int kBatch = 4;
    const Segments& segments = plan.segments;
    for (int word = threadIdx.x; word < plan.runs * (kMarkPitch / 4); word += plan.threads) {
      reinterpret_cast<uint32_t*>(marks)[word] = 0;
    }
    __syncthreads();
    if (segments.count == 0) return false;
    const int64_t final = last();
    const uint64_t earliest = bounds_of(first).begin, latest = bounds_of(final).end;
    bool valid = has_valid_ends(segments) & (earliest <= first_row) & (latest >= end_row()) & (latest <= segments.rows);
#pragma unroll 1
    for (int64_t base = first + threadIdx.x; base <= final; base += kBatch * plan.threads) {
      Bounds batch[kBatch] = {};
      const int left = lesser(final - base, kBatch * kMostTileThreads);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * plan.threads <= left) batch[i] = bounds_of(base + i * plan.threads);
      }
#pragma unroll
      for (const Bounds& bounds : batch) {
        valid &= bounds.begin <= bounds.end;
        const uint64_t distance = static_cast<uint64_t>(bounds.end) - (first_row + 1);
        const uint32_t row = distance;
        if (bounds.begin < bounds.end && distance < rows) marks[row + row / kRows * (kMarkPitch - kRows)] = 1;
      }
    }
    return valid;
  }

  // Needs a barrier after `mark`.
  __device__ Run<A, kRows> my_run(bool tile_starts) const {
    const uint8_t* mine = marks + run * kMarkPitch;
    uint32_t cuts = 0;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      cuts |= (reinterpret_cast<const uint32_t*>(mine)[i] * 0x10204080u >> 28) << 4 * i;  // four bytes to four bits
    }
    const bool starts = run == 0 ? tile_starts : mine[kRows - 1 - kMarkPitch];
    return {&at(run * kRows), pitch(), cuts, starts, mine[kRows - 1] != 0};
  }

  // Calls `use(place, bounds, fetch(place))` for this thread's share of the sequences from `first` up to `end`.
  // `place` is that of its column, in a tensor with a row for each sequence.
  template <class Fetch, class Use>
  __device__ void for_sequences(int64_t end, Fetch fetch, Use use) const {
    constexpr int kBatch = 4;
    if (column >= columns) return;
    const int64_t stride = plan.runs * plan.segments.width;
    int64_t place = place_in(first + run);
#pragma unroll 1
    for (int64_t base = first + run; base < end; base += kBatch * plan.runs, place += kBatch * stride) {
      const int left = lesser(end - base, kBatch * kMostTileThreads);
      Bounds batch[kBatch] = {};
      decltype(fetch(0)) fetched[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * plan.runs < left) batch[i] = bounds_of(base + i * plan.runs), fetched[i] = fetch(place + i * stride);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * plan.runs < left) use(place + i * stride, batch[i], fetched[i]);
      }
    }
  }
};

}  // namespace ort_ops::cuda
