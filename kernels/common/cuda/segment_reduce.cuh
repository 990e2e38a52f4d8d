// The loop for operators that summarise each sequence, and perhaps then rewrite its rows. An operator has
//
//   Tile, Summary, kInputs, inputs[kInputs], kBlocks (for each processor), and kRewrites: whether it writes every row
//   Memory summarise(tile, run, pieces)   fills in the summaries of the run's head and tail
//   finish(tile, run, memory, pieces)     gets those of their whole sequences
//   poison(tile)                          instead of both, for bad offsets
//   write(tile, valid)
#pragma once

#include "common/cuda/segment_join.cuh"
#include "common/cuda/segment_staging.cuh"

namespace ort_ops::cuda {

template <class Operator>
__device__ __forceinline__ void reduce_tile(const Tiling& plan, const Operator& op,
                                            const Exchange<typename Operator::Summary>& exchange, int job,
                                            bool is_second) {
  const typename Operator::Tile tile(plan, job, Operator::kInputs);
  if (tile.columns <= 0) return;
#pragma unroll
  for (int i = 0; i < Operator::kInputs; ++i) start_loading(tile, op.inputs[i], tile.values + i * tile.size());
  bool valid = tile.mark();
#pragma unroll
  for (int i = 0; i < Operator::kInputs; ++i) finish_loading(tile, tile.values + i * tile.size());
  valid = __syncthreads_and(valid);
  if (valid) {
    const Bounds first = tile.bounds_of(tile.first);
    const Crossing before(plan, first, tile.first_row), after(plan, tile.bounds_of(tile.last()), tile.end_row());
    const auto run = tile.my_run(!before);
    Pieces<typename Operator::Summary> pieces;
    auto memory = op.summarise(tile, run, pieces);
    if (!join<Operator::kRewrites>(tile, run, before, after, exchange, is_second, pieces)) {
      if (threadIdx.x == 0) exchange.put_off[atomicAdd(exchange.put_off, 1) + 2] = job;
      return;
    }
    op.finish(tile, run, memory, pieces);
  } else {
    fill_with_nan(tile);
  }
  op.write(tile, valid);
}

// The second launch goes backwards, since the tiles that were read last may still be in the cache.
template <class Operator>
__global__ void __launch_bounds__(kMostTileThreads, Operator::kBlocks)
    reduce_tiles(const __grid_constant__ Tiling plan, const __grid_constant__ Operator op,
                 const __grid_constant__ Exchange<typename Operator::Summary> exchange, bool is_second) {
  const int count = is_second ? exchange.put_off[0] + 1 : gridDim.x;
#pragma unroll 1
  for (unsigned i = blockIdx.x; i < count; i += gridDim.x) {
    reduce_tile(plan, op, exchange, is_second ? exchange.put_off[count - i] : i, is_second);
    if (is_second) __syncthreads();
  }
}

// `tensors` are those that have the ragged rows.
template <class T, class Operator>
void reduce_segments(Cuda& call, const Segments& segments, const Operator& op,
                     std::initializer_list<const void*> tensors) {
  using Summary = typename Operator::Summary;
  Tiling plan(segments, kElementType<T>, Operator::Tile::kRows, tensors);
  const int64_t tiles = plan.tiles.value(), multiples = (tiles - 1) / kLongTiles, width = segments.width;
  Exchange<Summary> exchange{};
  if (tiles > 1) {
    const int64_t heads = Operator::kRewrites ? tiles : 0, summaries = (heads + tiles + multiples) * width;
    const int64_t words = ceil_div(summaries * sizeof(Summary) + (plan.jobs + 1) * sizeof(int), sizeof(int64_t));
    int64_t* memory = call.scratch<int64_t>(words);
    Summary* tails = reinterpret_cast<Summary*>(memory);
    exchange = {heads > 0 ? tails + tiles * width : nullptr, tails, tails + (tiles + heads) * width,
                reinterpret_cast<int*>(tails + summaries)};
    plan.prepare(call, memory, words);
  }
  const int shared_bytes = plan.shared_bytes(Operator::kInputs);
  call.launch_with_shared(reduce_tiles<Operator>, plan.jobs, plan.threads, shared_bytes, plan, op, exchange, false);
  if (tiles == 1) return;
  const int64_t slabs = ceil_div(width, kLongSlabWidth);
  if (multiples > 0) call.launch(summarise_long_sequences<Summary>, multiples * slabs, kLongThreads, plan, exchange, slabs);
  int resident = 0;
  Cuda::check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, reduce_tiles<Operator>, plan.threads, shared_bytes));
  call.launch_with_shared(reduce_tiles<Operator>, lesser(plan.jobs, resident * Cuda::processors()), plan.threads, shared_bytes, plan, op, exchange, true);
}

}  // namespace ort_ops::cuda
