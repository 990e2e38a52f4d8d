// The loop for operators that summarise each sequence and then rewrite its rows, while the tile is still on the chip.
//
// Tiles publish the summaries of the sequences that cross their edges, and wait a little for their neighbours'. A tile
// is put off to a second launch if it has part of a long sequence, which a kernel in between summarises, or if it
// waited in vain. So nothing depends on how blocks are scheduled, and since summaries merge in the same order either
// way, neither do the bits. An operator has
//
//   Tile, Summary (made of words the size of a value), inputs[kInputs], out and kRegisters
//   Memory summarise(tile, run, pieces)   fills in the summaries of the run's head and tail
//   finish(tile, run, memory, pieces)     gets those of their whole sequences, and leaves the results in the tile
//   kIsSparse, and then reaches(tile, summary): whether this thread's run gives more than zeros
#pragma once

#include "primitives/cuda/segment_staging.cuh"
#include "primitives/cuda/segment_summaries.cuh"

namespace ort_ops::cuda::ragged {

constexpr int kMostPolls = 100;
constexpr int kCollectors = 4;  // threads that fetch a column's summaries from each side

// In scratch memory that starts with all bits set, which stands for "not yet".
template <class Summary>
struct Exchange : Partials<Summary> {
  Summary* wholes;  // [tiles / kLongTiles, width]: of each long sequence, by its first tile
  int* put_off;     // how many jobs, less one, and then which
};

template <class A, class Summary>
struct Words {
  static constexpr int kCount = sizeof(Summary) / sizeof(A);
  Word<A> words[kCount];
};

template <class A, class Summary>
__device__ __forceinline__ void publish(Summary summary, Summary* place) {
  const auto bits = bit_cast<Words<A, Summary>>(summary);
#pragma unroll
  for (int i = 0; i < bits.kCount; ++i) reinterpret_cast<volatile Word<A>*>(place)[i] = bits.words[i];
}

// Each word shows for itself whether it has come, so no fence is needed. A NaN that looks like "not yet" only costs
// time.
template <class A, class Summary>
__device__ __forceinline__ Summary await(const Summary* place, int& polls_left) {
  Words<A, Summary> bits;
  bool is_blank;
#pragma unroll 1
  do {
    is_blank = false;
#pragma unroll
    for (int i = 0; i < bits.kCount; ++i) {
      bits.words[i] = reinterpret_cast<const volatile Word<A>*>(place)[i];
      is_blank |= bits.words[i] == ~Word<A>{0};
    }
  } while (is_blank && --polls_left > 0);
  return bit_cast<Summary>(bits);
}

// Replaces the summaries of the pieces by those of their sequences. False if the tile must be put off.
template <class Tile, class Run, class Summary>
__device__ __forceinline__ bool join(const Tile& tile, const Run& run, const Exchange<Summary>& exchange,
                                     bool is_second, Pieces<Summary>& pieces) {
  using A = typename Tile::A;
  __shared__ RunScan<Summary, true> scan;
  __shared__ Summary collected[kMostTileThreads];
  scan.fill(tile, run, pieces);

  const int me = tile.thread, pitch = tile.pitch();
  const Edge &top = tile.facts.top, &bottom = tile.facts.bottom;
  const bool is_top = me < pitch, is_bottom = me + pitch >= tile.plan.threads, has_column = tile.has_column();
  if (!is_second) {
    if (has_column && (is_top || is_bottom)) {
      publish<A>(is_top ? scan.ups[me] : scan.downs[me],
                 (is_top ? exchange.heads : exchange.tails) + tile.place_in(tile.facts.index));
    }
    if (top.is_long() || bottom.is_long()) return false;
  }

  const int earlier = !top.is_crossed() ? 0 : top.is_long() ? 1 : tile.facts.index - top.first_tile;
  const int later = !bottom.is_crossed() ? 0 : bottom.is_long() ? 1 : bottom.last_tile - tile.facts.index;
  const bool looks_back = tile.run < kCollectors;
  const int count = looks_back ? earlier : later, first = looks_back ? tile.run : tile.run - kCollectors;
  int polls_left = kMostPolls;
  if (first < lesser(count, kCollectors)) {
    const Edge edge = looks_back ? top : bottom;
    const Summary* source = edge.is_long() ? exchange.wholes : looks_back ? exchange.tails : exchange.heads;
    source += tile.place_in(edge.is_long() ? edge.first_tile / unsigned{kLongTiles}
                            : looks_back   ? edge.first_tile
                                           : tile.facts.index + 1);
    Summary total = Summary::none();
#pragma unroll 1
    for (int i = first; has_column && i < count; i += kCollectors) {
      total = total.with(await<A>(source + i * tile.plan.segments.width, polls_left));
    }
    collected[me] = total;
  }
  if (__syncthreads_or(polls_left <= 0) && !is_second) return false;

  const auto with_collected = [&](Summary summary, const Edge& edge, int first, int count) {
    if (edge.is_long()) summary = Summary::none();
#pragma unroll 1
    for (int i = first; i < first + lesser(count, kCollectors); ++i)
      summary = summary.with(collected[i * pitch + tile.column]);
    return summary;
  };
  Summary head = pieces.head;
  bool is_whole = false;
  if (!run.starts) {
    if (!is_top) head = scan.downs[me - pitch].with(head);
    if (is_top || scan.openings[me - pitch] & scan.kOpenAbove)
      head = with_collected(head, top, 0, earlier), is_whole = top.is_long();
  }
  Summary tail = run.cuts ? pieces.tail : head;
  if (!run.ends && (run.cuts || !is_whole)) {
    if (!is_bottom) tail = tail.with(scan.ups[me + pitch]);
    if (is_bottom || scan.openings[me + pitch] & scan.kOpenBelow)
      tail = with_collected(tail, bottom, kCollectors, later);
  }
  pieces = {run.cuts ? head : tail, tail};
  return true;
}

template <class Summary>
__global__ void __launch_bounds__(kLongThreads)
    summarise_long_sequences(Tiling plan, Exchange<Summary> exchange, LongBlocks blocks) {
  summarise_long_sequence(plan, exchange, blocks, [&](const Edge& edge, int64_t column, Summary whole) {
    exchange.wholes[edge.first_tile / kLongTiles * plan.segments.width + column] = whole;
  });
}

// Whether a tile within one long sequence gives only zeros, and so need not be read again. For the whole block.
template <class Operator, class Tile, class Summary>
__device__ __forceinline__ bool is_all_zeros(const Tile& tile, const Exchange<Summary>& exchange) {
  if constexpr (Operator::kIsSparse) {
    const TileFacts& facts = tile.early;
    if (!facts.top.is_long() || facts.top.sequence != facts.bottom.sequence) return false;
    if (tile.thread == 0) tile.facts = facts;
    const int64_t row = facts.top.first_tile / kLongTiles * tile.plan.segments.width + facts.first_column;
    return !__syncthreads_or(tile.column < facts.columns &&
                             Operator::reaches(tile, exchange.wholes[row + tile.column]));
  }
  return false;
}

template <class Operator>
__device__ __forceinline__ void rewrite_tile(const Tiling& plan, const Operator& op,
                                             const Exchange<typename Operator::Summary>& exchange, int job,
                                             bool is_second) {
  const typename Operator::Tile tile(plan, job, Operator::kInputs);
  if (tile.early.columns <= 0) return;
  if (is_second && is_all_zeros<Operator>(tile, exchange)) {
    fill_tile(tile, 0);
  } else if (load_tile(tile, op.inputs)) {
    const auto run = tile.my_run();
    Pieces<typename Operator::Summary> pieces;
    const auto memory = op.summarise(tile, run, pieces);
    if (!join(tile, run, exchange, is_second, pieces)) {
      if (tile.thread == 0) exchange.put_off[atomicAdd(exchange.put_off, 1) + 2] = job;
      return;
    }
    op.finish(tile, run, memory, pieces);
  } else {
    fill_tile(tile, not_a_number<float>());
  }
  store_tile(tile, op.out);
}

// The second launch goes backwards, since the tiles that were read last may still be in the cache.
template <class Operator>
__global__ void __maxnreg__(Operator::kRegisters)
    rewrite_tiles(const __grid_constant__ Tiling plan, const __grid_constant__ Operator op,
                  const __grid_constant__ Exchange<typename Operator::Summary> exchange, bool is_second) {
#pragma unroll 1
  for (int turn = blockIdx.x;; turn += gridDim.x) {
    int job = turn;
    if (is_second) {
      const int left = __ldg(exchange.put_off) + 1 - turn;
      if (left <= 0) return;
      job = __ldg(exchange.put_off + left);
    }
    rewrite_tile(plan, op, exchange, job, is_second);
    if (!is_second) return;
    __syncthreads();
  }
}

// `tensors` are those that have the ragged rows.
template <class T, class Operator>
void rewrite_segments(Cuda& call, const Segments& segments, const Operator& op,
                      std::initializer_list<const void*> tensors) {
  using Summary = typename Operator::Summary;
  Tiling plan(segments, kElementType<T>, Operator::Tile::kRows, tensors);
  const LongBlocks long_blocks(plan);
  const int64_t partials = plan.tiles.value() * segments.width,
                summaries = 2 * partials + long_blocks.multiples * segments.width;
  const int64_t words = ceil_div(summaries * sizeof(Summary) + (plan.jobs + 1) * sizeof(int), sizeof(int64_t));
  int64_t* memory = call.scratch<int64_t>(words);
  Summary* heads = reinterpret_cast<Summary*>(memory);
  const Exchange<Summary> exchange{
      {heads, heads + partials}, heads + 2 * partials, reinterpret_cast<int*>(heads + summaries)};
  plan.prepare(call, memory, words);

  const auto kernel = rewrite_tiles<Operator>;
  const int shared_bytes = plan.shared_bytes(Operator::kInputs);
  call.launch_with_shared(kernel, plan.jobs, plan.threads, shared_bytes, plan, op, exchange, false);
  if (plan.tiles.value() == 1) return;
  if (long_blocks.count > 0)
    call.launch(summarise_long_sequences<Summary>, long_blocks.count, kLongThreads, plan, exchange, long_blocks);
  plan.tiles_ahead = plan.tiles.value();  // none, since the later tiles are done by then
  int resident = 0;
  Cuda::check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, plan.threads, shared_bytes));
  call.launch_with_shared(kernel, lesser(plan.jobs, resident * Cuda::processors()), plan.threads, shared_bytes, plan,
                          op, exchange, true);
}

}  // namespace ort_ops::cuda::ragged
