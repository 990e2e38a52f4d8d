// CUDA's summing loop. sum_plans.cuh says which kernel serves which layout.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/cuda/formula.cuh"
#include "primitives/cuda/sum_plans.cuh"

namespace ort_ops {
namespace cuda {

// Enough loads in flight to keep memory busy.
template <class... Operands>
constexpr int kSumSlots = sizeof...(Operands) == 1 ? 4 : 2;

// Adds neighbours together, 2^count_log2 at a time, leaving the sums at the front.
template <class A, int kSize>
__device__ __forceinline__ void merge_neighbours(A (&terms)[kSize], int count_log2) {
#pragma unroll
  for (int level = 1; kSize >> level > 0; ++level) {
    if (level > count_log2) return;
#pragma unroll
    for (int i = 0; i < kSize >> level; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
  }
}

// Zeroes the terms of the pack at `index` that lie outside [begin, end).
template <class A, int kSize>
__device__ __forceinline__ void keep_within(A (&terms)[kSize], int64_t index, int64_t begin, int64_t end) {
  if (index >= begin && index + kSize <= end) return;
  const int first = greater(begin - index, 0), last = lesser(end - index, kSize);
#pragma unroll
  for (int i = 0; i < kSize; ++i) terms[i] = i >= first && i < last ? terms[i] : 0;
}

template <class T, class Formula, class... Operands>
__global__ void __launch_bounds__(kThreads)
    sum_short_runs(ShortRunsPlan plan, Sums<T> sums, Formula formula, Operands... operands) {
  using A = Wide<T>;
  constexpr int kSize = kPackSize<T>, kSlots = kSumSlots<Operands...>;
  __shared__ A tile[padded(kThreads * kSlots * kSize)];
  const int64_t first_run = int64_t{blockIdx.x} * plan.runs_per_block;
  const int runs = lesser(plan.runs_per_block, plan.runs - first_run), kept = kSize >> plan.merged_log2;

  Slots<kSlots> slots;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const int place = (slot * kThreads + threadIdx.x) * kSize;
    slots.index[slot] = first_run * plan.post + place;
    slots.active[slot] = place < runs * plan.post;
    slots.owned[slot] = true;
  }
  const auto stage = [&](int slot, A(&terms)[kSize]) {
    merge_neighbours(terms, plan.merged_log2);
    A* place = tile + padded((slot * kThreads + threadIdx.x) * kept);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < kept) place[i] = terms[i];
    }
  };
  formula.evaluate(slots, stage, operands...);
  __syncthreads();

  const int length = plan.post >> plan.merged_log2;
#pragma unroll 1
  for (int run = threadIdx.x; run < runs; run += kThreads) {
    A total = tile[padded(run * length)];
#pragma unroll 2
    for (int i = 1; i < length; ++i) total += tile[padded(run * length + i)];
    sums.set(first_run + run, total);
  }
}

template <class T, class Formula, class... Operands>
__global__ void __launch_bounds__(kThreads)
    sum_long_runs(LongRunsPlan plan, Sums<T> sums, Formula formula, Operands... operands) {
  using A = Wide<T>;
  constexpr int kSize = kPackSize<T>, kSlots = kSumSlots<Operands...>;
  const int lane = threadIdx.x & ((1 << plan.lanes_log2) - 1), stride = kSize << plan.lanes_log2;
  int64_t run = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> plan.lanes_log2;
  const int64_t piece = plan.pieces.split(run);
  const int64_t begin = run * plan.post + piece * plan.piece_size;
  const int size = run < plan.runs ? lesser(plan.piece_size, plan.post - piece * plan.piece_size) : -kSize;

  // Positions are relative to `begin`, so the first pack's can be negative.
  A total = 0;
#pragma unroll 1
  for (int position = lane * kSize - (begin & (kSize - 1)); position < size; position += kSlots * stride) {
    Slots<kSlots> slots;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      slots.index[slot] = begin + (position + slot * stride);
      slots.active[slot] = position + slot * stride < size;
      slots.owned[slot] = slot > 0 || position >= 0;
    }
    const auto add = [&](int slot, A(&terms)[kSize]) {
      keep_within(terms, position + slot * stride, 0, size);
      merge_neighbours(terms, kSize);
      total += terms[0];
    };
    formula.evaluate(slots, add, operands...);
  }

  total = group_sum(total, plan.lanes_log2);
  if (lane == 0 && run < plan.runs) {
    const int64_t channel = plan.n.split(run);
    sums.set((run * plan.pieces.value() + piece) * plan.n.value() + channel, total);
  }
}

template <class T, class Formula, class... Operands>
__global__ void __launch_bounds__(kThreads, 4)
    sum_tiles(TilePlan plan, Sums<T> sums, Formula formula, Operands... operands) {
  using A = Wide<T>;
  constexpr int kSize = kPackSize<T>, kSlots = kSumSlots<Operands...>;
  __shared__ A tile[padded(kThreads * kSlots * kSize)];
  const Layout& layout = plan.layout;
  int block = blockIdx.x;
  const int piece_number = plan.pieces.split(block);
  const int64_t first_channel = int64_t{plan.tiles.split(block)} * plan.channels;
  const int split = plan.splits.split(block);
  const int64_t first_slab = int64_t{block} * plan.slabs, first_row = int64_t{split} * plan.steps * plan.rows;
  const int slabs = lesser(plan.slabs, layout.outer - first_slab);
  const int channels = lesser(plan.channels, layout.n - first_channel);
  const int piece = lesser(plan.piece, layout.post - int64_t{piece_number} * plan.piece);
  const int width = channels * piece, strip_size = plan.strips == 1 ? slabs * plan.rows * width : width;
  const int64_t row_size = layout.n * layout.post;
  const int64_t end = lesser((first_slab + slabs) * layout.pre * row_size, formula.extent.size);
  const int64_t begin = (first_slab * layout.pre + first_row) * row_size + first_channel * layout.post +
                        int64_t{piece_number} * plan.piece;

  // Where a slot's pack starts within its strip, which is before the strip if that is not aligned.
  const auto locate = [&](int slot, int& strip) {
    strip = slot * kThreads + threadIdx.x;
    const int pack = plan.packs_per_strip.split(strip);
    return pack * kSize - static_cast<int>((begin + strip * row_size) & (kSize - 1));
  };
  Slots<kSlots> slots;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    int strip;
    const int position = locate(slot, strip);
    slots.index[slot] = strip < plan.strips && position < strip_size ? begin + strip * row_size + position : end;
    slots.owned[slot] = position >= 0;
  }

  A totals[kSlots][kSize] = {};
  const auto add = [&](int slot, A(&terms)[kSize]) {
    keep_within(terms, slots.index[slot], slots.index[slot], end);
#pragma unroll
    for (int i = 0; i < kSize; ++i) totals[slot][i] += terms[i];
  };
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) slots.active[slot] = slots.index[slot] < end;
    formula.evaluate(slots, add, operands...);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) slots.index[slot] += plan.rows * row_size;
  }

#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    int strip;
    const int position = locate(slot, strip);
    const unsigned limit = strip < plan.strips ? strip_size : 0;
    const int place = strip * width + position;
    if (place % kSize == 0 && position >= 0 && position + kSize <= limit) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) tile[padded(place) + i] = totals[slot][i];
      continue;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (static_cast<unsigned>(position + i) < limit) tile[padded(place + i)] = totals[slot][i];
    }
  }
  __syncthreads();
  const int64_t part = (first_slab * plan.splits.value() + split) * plan.pieces.value() + piece_number;
  const int64_t first_sum = part * layout.n + first_channel;
  plan.fold(tile, slabs * channels, width, piece,
            [&](int slab, int channel, A total) { sums.set(first_sum + (slab * channels + channel), total); });
}

}  // namespace cuda

// Sums [outer, pre, n] over `pre`.
template <class T>
void add_parts(Cuda& call, const Layout& layout, const Wide<T>* parts, Sums<T> sums);

template <class T, class AnyLayout, class Math, int kOutputs, class... Operands>
void sum_terms(Cuda& call, const AnyLayout& layout, Math math, Sums<T> sums, Outputs<T, kOutputs> outputs,
               Operands... operands) {
  using namespace cuda;
  using Terms = Formula<T, Math, kOutputs>;
  constexpr int kSize = kPackSize<T>, kSlots = kSumSlots<Operands...>;
  const Terms formula{math, outputs, extent_of(layout.large_size(), outputs, operands...)};
  const auto run = [&](auto kernel, const auto& plan, int64_t parts) {
    sum_in_parts(call, layout, parts, sums, [&](Sums<T> destination) {
      call.launch(kernel, plan.blocks, kThreads, plan, destination, formula, for_device(call, operands)...);
    });
  };
  if (ShortRunsPlan::suits(layout)) {
    run(sum_short_runs<T, Terms, OnDevice<Operands>...>, ShortRunsPlan(layout, kSize, kSlots), 1);
  } else if (LongRunsPlan::suits(layout, kSize)) {
    const LongRunsPlan plan(layout, kSize);
    run(sum_long_runs<T, Terms, OnDevice<Operands>...>, plan, plan.parts);
  } else if constexpr (!std::is_same_v<AnyLayout, Rows>) {
    const auto kernel = sum_tiles<T, Terms, OnDevice<Operands>...>;
    static const int blocks_per_processor = Cuda::blocks_per_processor(kernel, kThreads);
    const TilePlan plan(layout, kSize, kSlots, blocks_per_processor * Cuda::processors(), kOutputs > 0);
    run(kernel, plan, plan.parts);
  }
}

// See primitives/operands.h.
template <class T, class AnyLayout, class Math, int kOutputs, class... Operands>
void sum(Cuda& call, const AnyLayout& layout, Math math, Sums<T> sums, Outputs<T, kOutputs> outputs,
         Operands... operands) {
  sum_terms(call, layout, math, sums, outputs, operands...);
}

// A tensor's own sums, which are compiled once, in sum_columns.cu.
template <class T>
void sum(Cuda& call, const Layout& layout, Identity math, Sums<T> sums, Outputs<T, 0> outputs, Dense<T> values);

}  // namespace ort_ops
