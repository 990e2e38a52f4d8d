#include "common/cuda/segment_reduce.cuh"
#include "common/registry.h"
#include "sequence_pool/operator.h"

namespace ort_ops {
namespace cuda {
namespace {

// Each piece leaves its summary in its last row, from where the sequences that end in the tile are written.
template <class A, class Result>
struct Pool {
  static constexpr int kInputs = 1, kRows = kRunRows<A>, kBlocks = 4;
  static constexpr bool kRewrites = false;
  using Tile = cuda::Tile<A, kRows>;
  using Summary = Result;
  struct Memory {};

  const void* inputs[kInputs];
  void* out;
  Pooling pooling;

  __device__ Memory summarise(const Tile&, Run<A, kRows> run, Pieces<Summary>& pieces) const {
    Summary summary{};
    run = run.afresh();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Summary next{run[i]};
      summary = run.piece_starts_at(i) ? next : summary.with(next);
      if (run.piece_ends_at(i)) run[i] = summary.value;
    }
    pieces = {{run[run.head_end()]}, summary};
    return {};
  }

  __device__ void finish(const Tile&, Run<A, kRows> run, Memory, Pieces<Summary> wholes) const {
    run[run.head_end()] = wholes.head.value;
  }

  __device__ void write(const Tile& tile, bool valid) const {
    __syncthreads();
    with_type<A>(tile.plan.type, [&](auto type) {
      using T = decltype(type);
      const auto write_one = [&](int64_t place, Bounds bounds, bool) {
        A value = valid ? pooling.pad_value : not_a_number<A>();
        if (valid && bounds.begin < bounds.end) {
          value = tile.at(bounds.end - 1 - tile.first_row);
          if (pooling.divides()) value /= pooling.divisor<A>(bounds.end - bounds.begin);
        }
        static_cast<T*>(out)[place] = narrow<T>(value);
      };
      tile.for_sequences(tile.next, [](int64_t) { return false; }, write_one);
    });
  }
};

template <class A>
__global__ void take_one_row(Segments segments, Pooling pooling, ElementType type, Divisor<int64_t> width, const void* x, void* out) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  int64_t sequence = index;
  const int64_t column = width.split(sequence);
  if (sequence >= segments.count) return;
  const uint64_t begin = segments.offsets[sequence], end = segments.offsets[sequence + 1];
  const bool valid = has_valid_ends(segments) & (begin <= end) & (end <= segments.rows);
  const int64_t source = pooling.row_taken(begin, end) * segments.width + column;
  with_type<A>(type, [&](auto element) {
    using T = decltype(element);
    const T fallback = narrow<T>(valid ? pooling.pad_value : not_a_number<A>());
    static_cast<T*>(out)[index] = valid && begin < end ? static_cast<const T*>(x)[source] : fallback;
  });
}

// Puts each sequence's row of `pooled` in the last row of each of its pieces. Needs a barrier before and after.
template <class Tile>
__device__ __forceinline__ void hand_to_pieces(const Tile& tile, Pooling pooling, const void* pooled) {
  using A = typename Tile::A;
  constexpr int kRows = Tile::kRows;
  with_type<A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    const auto hand_over = [&](int64_t, Bounds bounds, T given) {
      const int begin = greater(bounds.begin - tile.first_row, 0), end = lesser(bounds.end - tile.first_row, tile.rows);
      if (begin >= end) return;
      A value = widen(given);
      if (pooling.divides()) value /= pooling.divisor<A>(bounds.end - bounds.begin);
      tile.at(end - 1) = value;
#pragma unroll 1
      for (int row = static_cast<unsigned>(begin) / kRows * kRows + kRows; row < end; row += kRows) tile.at(row - 1) = value;
    };
    tile.for_sequences(tile.last() + 1, [&](int64_t place) { return static_cast<const T*>(pooled)[place]; }, hand_over);
  });
}

// Moves each piece's value to the last of its rows that has a bit in `chosen`, and clears the other rows.
template <class A, int kRows>
__device__ __forceinline__ void send_to_one_row(Run<A, kRows> run, uint64_t chosen) {
  A value = 0;
  run = run.afresh();
#pragma unroll
  for (int i = kRows - 1; i >= 0; --i) {
    if (run.piece_ends_at(i)) value = run[i];
    const bool is_chosen = chosen & uint64_t{1} << i;
    run[i] = is_chosen ? value : 0;
    value = is_chosen ? 0 : value;
  }
}

template <class A>
__global__ void __launch_bounds__(kMostTileThreads, 4)
    spread_tiles(const __grid_constant__ Tiling plan, Pooling pooling, const void* pooled, void* out) {
  constexpr int kRows = kRunRows<A>;
  const Tile<A, kRows> tile(plan, blockIdx.x, 1);
  if (tile.columns <= 0) return;
  if (__syncthreads_and(tile.mark())) {
    hand_to_pieces(tile, pooling, pooled);
    auto run = tile.my_run(tile.bounds_of(tile.first).begin == tile.first_row);
    __syncthreads();
    if (pooling.takes_one_row()) {
      const uint64_t cuts = run.cuts;
      send_to_one_row(run, pooling.mode == PoolMode::kFirst ? cuts << 1 | run.starts : cuts | uint64_t{run.ends} << (kRows - 1));
    } else {
      A value = 0;
      run = run.afresh();
#pragma unroll
      for (int i = kRows - 1; i >= 0; --i) {
        if (run.piece_ends_at(i)) value = run[i];
        run[i] = value;
      }
    }
  } else {
    fill_with_nan(tile);
  }
  store_tile(tile, out);
}

template <class A>
struct MaxGradient {
  static constexpr int kInputs = 1, kRows = kRunRows<A>, kBlocks = 3;
  static constexpr bool kRewrites = true;
  using Tile = cuda::Tile<A, kRows>;
  using Summary = Leader<A, Word<A>>;  // its place is the number of a run

  const void* inputs[kInputs];
  const void* d_out;
  void* dx;

  __device__ static Word<A> number(const Tile& tile) { return Word<A>(tile.index) * tile.plan.runs + tile.run; }

  // Returns a bit for each row that beats all before it in its piece.
  __device__ uint64_t summarise(const Tile& tile, Run<A, kRows> run, Pieces<Summary>& pieces) const {
    uint64_t records = 0;
    A best = 0;
    run = run.afresh();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const A value = run[i];
      if (run.piece_starts_at(i) | beats(value, best)) best = value, records |= uint64_t{1} << i;
    }
    const int head_best = 63 - __clzll(records & ((uint64_t{2} << run.head_end()) - 1));
    pieces = {{run[head_best], number(tile)}, {best, number(tile)}};
    return records;
  }

  __device__ void finish(const Tile& tile, Run<A, kRows> run, uint64_t records, Pieces<Summary> wholes) const {
    if (wholes.head.place != number(tile)) records &= ~uint64_t{1} << run.head_end();
    if (wholes.tail.place != number(tile)) records &= (uint64_t{1} << run.tail_start()) - 1;
    hand_to_pieces(tile, {PoolMode::kMax}, d_out);
    __syncthreads();
    send_to_one_row(run, records);
  }

  __device__ void write(const Tile& tile, bool) const { store_tile(tile, dx); }
};

}  // namespace
}  // namespace cuda

template <class T>
void pool(Cuda& call, const Segments& segments, Pooling pooling, const T* x, T* out) {
  using namespace cuda;
  using A = Wide<T>;
  if (pooling.takes_one_row()) {
    call.launch(take_one_row<A>, ceil_div(segments.count * segments.width, 256), 256, segments, pooling, kElementType<T>, segments.width, x, out);
  } else if (pooling.mode == PoolMode::kMax) {
    reduce_segments<T>(call, segments, Pool<A, Maximum<A>>{{x}, out, pooling}, {x});
  } else {
    reduce_segments<T>(call, segments, Pool<A, Total<A>>{{x}, out, pooling}, {x});
  }
}

template <class T>
void spread_pooled(Cuda& call, const Segments& segments, Pooling pooling, const T* d_out, T* dx) {
  using namespace cuda;
  Tiling plan(segments, kElementType<T>, kRunRows<Wide<T>>, {dx});
  plan.prepare(call);
  call.launch_with_shared(spread_tiles<Wide<T>>, plan.jobs, plan.threads, plan.shared_bytes(1), plan, pooling, d_out, dx);
}

template <class T>
void spread_to_maxima(Cuda& call, const Segments& segments, const T* d_out, const T* x, T* dx) {
  using namespace cuda;
  if (segments.rows / kRunRows<float> >= UINT32_MAX - kMostTileThreads) fail("X has too many rows for CUDA.");
  reduce_segments<T>(call, segments, MaxGradient<Wide<T>>{{x}, d_out, dx}, {x, dx});
}

static const Registration<Cuda, SequencePool, SequencePoolGrad, SequenceMaxGrad> registration;

}  // namespace ort_ops
