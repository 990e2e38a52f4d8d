// Each sequence's row of dOut goes to the last row of each of its pieces, and from there up the run.
#include "ops/sequence_pool/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"
#include "primitives/cuda/segment_rewrite.cuh"

namespace ort_ops {
namespace cuda::ragged {
namespace {

// Starts fetching the rows that `hand_to_pieces` will need.
template <class Tile>
__device__ __forceinline__ void prefetch_pooled(const Tile& tile, const void* pooled) {
  if (!tile.has_column()) return;
  const int64_t step = tile.plan.runs * tile.plan.row_bytes;
  const char* address = tile.elements().at(pooled, tile.place_in(tile.facts.top.sequence + tile.run));
  const uint32_t count = tile.endings() + tile.facts.bottom.is_crossed();
#pragma unroll 1
  for (uint32_t i = tile.run; i < count; i += tile.plan.runs, address += step) prefetch(address);
}

// Needs a barrier before and after.
template <class Tile>
__device__ __forceinline__ void hand_to_pieces(const Tile& tile, SequencePooling pooling, const void* pooled) {
  using A = typename Tile::A;
  constexpr int kRows = Tile::kRows;
  if (!tile.has_column()) return;
  struct Item {
    Bounds bounds;
    Word<A> bits;
  };
  const char* column = tile.elements().at(pooled, tile.place_in(tile.facts.top.sequence));
  const uint32_t endings = tile.endings();
  const auto fetch = [&](uint32_t i) {
    return Item{tile.bounds_of(i), tile.elements().load(column + i * tile.plan.row_bytes)};
  };
  const auto hand_over = [&](uint32_t i, Item item) {
    int begin = i == 0 ? 0 : item.bounds.begin, end = i == endings ? tile.facts.rows : item.bounds.end;
    if (endings == 0) begin = tile.run * kRows, end = begin + kRows;
    if (begin >= end) return;
    A value = tile.elements().widened(item.bits);
    if (pooling.divides())
      value = pooling.divided(value, i == 0 || i == endings ? static_cast<A>(tile.length_of(i)) : end - begin);
    tile.at(end - 1) = value;
#pragma unroll 1
    for (int row = begin / unsigned{kRows} * kRows + kRows; row < end; row += kRows) tile.at(row - 1) = value;
  };
  // Within one sequence, each thread fetches for itself.
  in_batches(endings == 0 ? 0 : tile.run, tile.plan.runs, endings + tile.facts.bottom.is_crossed(), fetch, hand_over);
}

// Moves each piece's value to the last of its rows that has a bit in `chosen`, and clears the other rows.
template <class A, int kRows>
__device__ __forceinline__ void send_to_one_row(const Run<A, kRows>& run, uint64_t chosen) {
  const uint32_t later = chosen >> 1;
  A carried = 0;
  run.up([&](int row, A value, A& slot, bool, bool last) {
    if (last) carried = value;
    const bool is_chosen = row == 0 ? chosen & 1 : later & 1u << (row - 1);
    slot = is_chosen ? carried : 0;
    carried = is_chosen ? 0 : carried;
  });
}

template <class A>
__global__ void __maxnreg__(40)
    spread_tiles(const __grid_constant__ Tiling plan, SequencePooling pooling, const void* pooled, void* out) {
  constexpr int kRows = kRunRows<A>;
  const Tile<A, kRows> tile(plan, blockIdx.x, 1);
  if (tile.early.columns <= 0) return;
  if (__syncthreads_and(tile.mark())) {
    if (tile.endings() > kBatch * plan.runs) prefetch_pooled(tile, pooled);
    hand_to_pieces(tile, pooling, pooled);
    const auto run = tile.my_run();
    __syncthreads();
    if (pooling.takes_one_row()) {
      const uint64_t cuts = run.cuts;
      send_to_one_row(run, pooling.mode == SequenceMode::kFirst ? cuts << 1 | run.starts
                                                                : cuts | uint64_t{run.ends} << (kRows - 1));
    } else {
      A carried = 0;
      run.up([&](int, A value, A& slot, bool, bool last) {
        if (last) carried = value;
        slot = carried;
      });
    }
  } else {
    fill_tile(tile, not_a_number<A>());
  }
  store_tile(tile, out);
}

template <class A>
struct MaxGradient {
  static constexpr int kInputs = 1, kRows = kRunRows<A>, kRegisters = sizeof(A) == 8 ? 96 : 48;
  static constexpr bool kIsSparse = true;
  using Tile = ragged::Tile<A, kRows>;
  using Summary = Leader<A, Word<A>>;  // its place is the number of a run

  const void* inputs[kInputs];
  const void* d_out;
  void* out;

  __device__ static Word<A> number(const Tile& tile) { return Word<A>(tile.facts.index) * tile.plan.runs + tile.run; }

  __device__ static bool reaches(const Tile& tile, Summary whole) {
    return whole.place == Word<A>(tile.early.index) * tile.plan.runs + tile.run;
  }

  // Returns a bit for each row that beats all before it in its piece.
  __device__ uint64_t summarise(const Tile& tile, const Run<A, kRows>& run, Pieces<Summary>& pieces) const {
    prefetch_pooled(tile, d_out);
    uint32_t later_records = 0;
    A best = run[0];
    run.down([&](int row, A value, A&, bool first, bool) {
      if (row > 0 && (first | beats(value, best))) best = value, later_records |= 1u << (row - 1);
    });
    const uint64_t records = uint64_t{later_records} << 1 | 1;
    const int head_best = 63 - __clzll(records & ((uint64_t{2} << run.head_end()) - 1));
    pieces = {{run[head_best], number(tile)}, {best, number(tile)}};
    return records;
  }

  __device__ void finish(const Tile& tile, const Run<A, kRows>& run, uint64_t records, Pieces<Summary> wholes) const {
    if (wholes.head.place != number(tile)) records &= ~uint64_t{1} << run.head_end();
    if (wholes.tail.place != number(tile)) records &= (uint64_t{1} << run.tail_start()) - 1;
    hand_to_pieces(tile, {SequenceMode::kMax}, d_out);
    __syncthreads();
    send_to_one_row(run, records);
  }
};

template <class T>
__global__ void divide_rows(Segments segments, SequencePooling pooling, Divisor<int64_t> width, const T* rows, T* out) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, sequence = width.quotient(index);
  if (sequence >= segments.count) return;
  const uint64_t begin = segments.offsets[sequence], end = segments.offsets[sequence + 1];
  out[index] = narrow<T>(pooling.divided(widen(rows[index]), end - begin));
}

// `expand_segments` copies whole packs, in one launch. Tiles are quicker for many scalar rows in short sequences, and
// spare a pass to divide, which pays in wide types and for short sequences.
bool suits_copying(const Segments& segments, int element_bytes, bool divides) {
  constexpr int64_t kFewElements = 1 << 20;
  if (segments.count == 0) return false;
  const int64_t mean_rows = segments.rows / segments.count;
  const bool in_halves = element_bytes == 2;
  if (divides && (!in_halves || mean_rows < 16)) return false;
  if (segments.rows * segments.width <= kFewElements) return true;
  // It reads the last two rows slowly if they are of an odd number of halves.
  if (in_halves && segments.width % 2 == 1 && segments.width > 1 && segments.count < 256) return false;
  return segments.width > 1 || mean_rows >= (in_halves ? 256 : 16);
}

}  // namespace
}  // namespace cuda::ragged

template <class T>
void spread_pooled(Cuda& call, const Segments& segments, SequencePooling pooling, const T* d_out, T* dx) {
  using namespace cuda;
  using namespace cuda::ragged;
  if (!pooling.takes_one_row() && suits_copying(segments, sizeof(T), pooling.divides())) {
    if (!pooling.divides()) return expand_segments(call, segments, d_out, dx);
    const int64_t size = segments.count * segments.width;
    T* divided = call.scratch<T>(size);
    call.launch(divide_rows<T>, ceil_div(size, kThreads), kThreads, segments, pooling, segments.width, d_out, divided);
    return expand_segments(call, segments, divided, dx);
  }
  Tiling plan(segments, kElementType<T>, kRunRows<Wide<T>>, {dx});
  plan.prepare(call);
  call.launch_with_shared(spread_tiles<Wide<T>>, plan.jobs, plan.threads, plan.shared_bytes(1), plan, pooling, d_out,
                          dx);
}

template <class T>
void spread_to_maxima(Cuda& call, const Segments& segments, const T* d_out, const T* x, T* dx) {
  using namespace cuda;
  using namespace cuda::ragged;
  if (segments.rows / kRunRows<float> >= UINT32_MAX - kMostTileThreads) fail("X has too many rows for CUDA.");
  rewrite_segments<T>(call, segments, MaxGradient<Wide<T>>{{x}, d_out, dx}, {x, dx});
}

#define INSTANTIATE(T) template void spread_pooled(Cuda&, const Segments&, SequencePooling, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

static const Registration<Cuda, SequencePoolGrad, SequenceMaxGrad> registration;

}  // namespace ort_ops
