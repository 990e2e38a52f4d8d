// Cuts ragged rows into equal tiles, whatever the lengths are. A block holds one tile in shared memory, and each of its
// threads walks down a run of rows in one column, told by a bit mask where sequences end. So every thread does the same
// work for a giant sequence as for tiny ones.
//
// Tiles hold wide values, so one kernel serves float32 and both half types.
#pragma once

#include "primitives/cuda/any_float.cuh"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/offsets.cuh"

namespace ort_ops::cuda::ragged {

constexpr int kMostTileThreads = 320;

// A sequence is long if its first and last tile are at least this far apart.
constexpr int kLongTiles = 32;

// The rows in a run. With 33, neighbouring threads use neighbouring banks of shared memory at every width.
template <class A, int kInputs = 1>
constexpr int kRunRows = sizeof(A) == 8 ? 9 : 32 / kInputs + 1;

// Where a tile starts: the sequence of its first row, and that sequence's tiles if it began in an earlier one.
struct alignas(16) Edge {
  int64_t sequence;
  int first_tile, last_tile;  // both -1 if the offsets are bad

  __device__ static Edge uncrossed(int64_t sequence, bool valid) { return {sequence, valid - 1, valid - 1}; }

  __device__ bool is_valid() const { return first_tile >= 0; }
  __device__ bool is_crossed() const { return first_tile < last_tile; }
  __device__ bool is_long() const { return last_tile - first_tile >= kLongTiles; }
};

// Wide rows are also cut into slabs of columns. A job is one slab of one tile.
struct Tiling {
  // `tensors` are those that have the ragged rows.
  Tiling(const Segments& segments, ElementType type, int run_rows, std::initializer_list<const void*> tensors);

  // Queues the search for `edges`, and sets all bits of `words` 64-bit words at `blank`.
  void prepare(Cuda& call, int64_t* blank = nullptr, int64_t words = 0);

  // For `inputs` tiles of values, and the marks.
  int shared_bytes(int inputs) const;

  Segments segments;
  ElementType type;
  Divisor<int> pitch;  // columns in a slab
  int runs, threads, tile_rows;
  // Jobs go through all tiles for a band of slabs at a time, which keeps the tiles of a sequence close in time.
  Divisor<int> tiles, band_slabs;
  int jobs;
  bool in_packs;
  int64_t row_bytes, pack_step;  // the second from one of a thread's packs to the next
  // From the tile that a block loads to the one that it asks the cache for.
  int tiles_ahead;
  int64_t bytes_ahead;
  const Edge* edges = nullptr;  // one more than there are tiles; null for a lone tile
};

constexpr int kBatch = 4;

// Calls `use(i, fetch(i))` for i = first, first + step, ... below `count`, with several fetches in flight.
template <class Fetch, class Use>
__device__ __forceinline__ void in_batches(uint32_t first, uint32_t step, uint32_t count, Fetch fetch, Use use) {
#pragma unroll 1
  for (; first + (kBatch - 1) * step < count; first += kBatch * step) {
    decltype(fetch(first)) fetched[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) fetched[i] = fetch(first + i * step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) use(first + i * step, fetched[i]);
  }
#pragma unroll 1
  for (; first < count; first += step) use(first, fetch(first));
}

__device__ __forceinline__ void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// What all threads of a block know about their tile. In shared memory, it takes no registers.
struct TileFacts {
  Edge top, bottom;
  int64_t start, first_column;  // of the tile, in a tensor and in a row
  int index, rows, columns;
  // Adding it makes a value new to the compiler, which would otherwise keep all that follows from it in registers.
  int zero;
};

// One thread's rows. Sequences cut them into pieces: the first is the head and the last the tail, which may be the
// same.
template <class A, int kRows>
struct Run {
  A* values;
  int pitch;
  uint32_t cuts;      // bit i: a sequence ends at row i, which is not the run's last
  bool starts, ends;  // whether a sequence does, at the first and the last row
  const volatile int* zero;

  __device__ A& operator[](int row) const { return values[row * pitch]; }
  __device__ int head_end() const { return cuts ? __ffs(cuts) - 1 : kRows - 1; }
  __device__ int tail_start() const { return 32 - __clz(cuts); }

  // Calls `visit(row, old, slot, first, last)` on each row in turn, with the value that its slot had, and whether it is
  // its piece's first and last. Rows are read ahead, as the compiler cannot tell that the writes leave them alone.
  template <bool kDownwards, class Visit>
  __device__ void walk(Visit visit) const {
    constexpr int kAhead = 3;
    const int nothing = *zero, step = pitch * static_cast<int>(sizeof(A)) + nothing;
    const uint32_t bits = cuts + nothing;
    const auto row_at = [](int i) { return kDownwards ? i : kRows - 1 - i; };
    const auto slot = [&](int i) -> A& {
      return *reinterpret_cast<A*>(reinterpret_cast<char*>(values) + row_at(i) * step);
    };
    A olds[kRows];
#pragma unroll
    for (int i = -kAhead; i < kRows; ++i) {
      if (i + kAhead < kRows) olds[i + kAhead] = slot(i + kAhead);
      const int row = row_at(i);
      if (i >= 0)
        visit(row, olds[i], slot(i), row == 0 || bits & 1u << (row - 1), row == kRows - 1 || bits & 1u << row);
    }
  }

  template <class Visit>
  __device__ void down(Visit visit) const {
    walk<true>(visit);
  }
  template <class Visit>
  __device__ void up(Visit visit) const {
    walk<false>(visit);
  }
};

// The rows of a sequence, counted from the tile's first. Right only for what lies within 2^31 rows of it.
struct Bounds {
  int begin, end;
};

template <class Value, int kRunRows>
struct Tile {
  using A = Value;
  static constexpr int kRows = kRunRows;
  static constexpr int kMarkPitch = kRows + 3;  // an odd number of words

  const Tiling& plan;
  TileFacts early{};  // for until `mark` and a barrier have put them in `facts`
  TileFacts& facts;
  int thread, run, column;  // this thread's
  A* values;
  uint8_t* marks;  // for each row, whether it is the last of a sequence

  // The edges are asked for first, or they would queue behind the tile's values.
  __device__ Tile(const Tiling& plan, int job, int inputs) : plan(plan), facts(shared_facts()) {
    extern __shared__ uint4 tile_memory[];
    run = thread = threadIdx.x + (job < 0);  // see TileFacts::zero
    column = plan.pitch.split(run);
    const int slab = plan.band_slabs.split(job), index = early.index = plan.tiles.split(job);
    if (plan.edges) {
      // If the compiler knew that all threads read the same, it would wait here to move it to a register that they
      // share.
      const Edge* edges = plan.edges + index + (run >= plan.runs);
      early.top = edges[0], early.bottom = edges[1];
    } else {
      early.top = Edge::uncrossed(0, has_valid_ends(plan.segments)),
      early.bottom = Edge::uncrossed(plan.segments.count, true);
    }
    const int64_t row = int64_t{index} * plan.tile_rows;
    early.first_column = int64_t{job * plan.band_slabs.value() + slab} * pitch();
    early.start = row * plan.segments.width + early.first_column;
    early.rows = lesser(plan.segments.rows - row, plan.tile_rows);
    early.columns = lesser(plan.segments.width - early.first_column, pitch());
    values = reinterpret_cast<A*>(tile_memory);
    marks = reinterpret_cast<uint8_t*>(values + inputs * size());
  }

  __device__ static TileFacts& shared_facts() {
    __shared__ TileFacts facts;
    return facts;
  }

  __device__ bool has_column() const { return column < facts.columns; }
  __device__ AnyFloat<A> elements() const { return {plan.type}; }
  __device__ int pitch() const { return plan.pitch.value(); }
  __device__ int size() const { return plan.threads * kRows; }
  __device__ int64_t first_row() const { return int64_t{facts.index} * plan.tile_rows; }

  // How many sequences, from the top edge's on, end in this tile.
  __device__ uint32_t endings() const { return facts.bottom.sequence - facts.top.sequence; }
  __device__ const int64_t* offsets() const { return plan.segments.offsets + facts.top.sequence; }

  __device__ Bounds bounds_of(uint32_t sequence) const {
    const uint32_t* low_words = reinterpret_cast<const uint32_t*>(offsets() + sequence);
    const uint32_t start = first_row();
    return {static_cast<int>(__ldg(low_words) - start), static_cast<int>(__ldg(low_words + 2) - start)};
  }
  __device__ int64_t length_of(uint32_t sequence) const {
    return __ldg(offsets() + sequence + 1) - __ldg(offsets() + sequence);
  }

  // Where this thread's column is in a row of a tensor, and in a row of the tile.
  __device__ int64_t place_in(int64_t row) const { return row * plan.segments.width + facts.first_column + column; }
  __device__ A& at(int row) const { return values[row * pitch() + column]; }

  // Marks where sequences end, and returns this thread's part of whether the offsets are good. Between them the tiles
  // check every offset, since even among bad ones a later row never finds an earlier sequence. For the whole block.
  __device__ bool mark() const {
#pragma unroll 1
    for (int i = thread; i < plan.runs * kMarkPitch / 16; i += plan.threads) reinterpret_cast<uint4*>(marks)[i] = {};
    __syncthreads();
    if (thread == 0) facts = early;
    bool valid = early.top.is_valid() & early.bottom.is_valid();
    const int64_t* entries = plan.segments.offsets + early.top.sequence;
    const uint32_t start = uint32_t{1} * early.index * plan.tile_rows + 1,
                   count = early.bottom.sequence - early.top.sequence;
#pragma unroll 1
    for (uint32_t i = plan.threads + kBatch * thread; i < count; i += kBatch * plan.threads) prefetch(entries + i);
    const auto fetch = [&](uint32_t i) { return longlong2{__ldg(entries + i), __ldg(entries + i + 1)}; };
    in_batches(thread, plan.threads, count, fetch, [&](uint32_t, longlong2 bounds) {
      valid &= bounds.x <= bounds.y;
      const uint32_t row = static_cast<uint32_t>(bounds.y) - start;
      if (bounds.x < bounds.y && row < early.rows) marks[row + row / kRows * (kMarkPitch - kRows)] = 1;
    });
    return valid;
  }

  // Needs a barrier after `mark`.
  __device__ Run<A, kRows> my_run() const {
    const uint8_t* mine = marks + run * kMarkPitch;
    uint32_t cuts = 0;
#pragma unroll
    for (int i = kRows / 4 - 1; i >= 0; --i) {
      // The product has the four bytes' bits at its top.
      cuts = __funnelshift_l(reinterpret_cast<const uint32_t*>(mine)[i] * 0x10204080u, cuts, 4);
    }
    const bool starts = run == 0 ? !facts.top.is_crossed() : mine[kRows - 1 - kMarkPitch];
    return {&at(run * kRows), pitch(), cuts, starts, mine[kRows - 1] != 0, &facts.zero};
  }
};

}  // namespace ort_ops::cuda::ragged
