// CUDA's loops along a row, which a team of 2^lanes_log2 neighbouring threads shares.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/pack.cuh"
#include "primitives/exponential.h"
#include "primitives/operands.h"
#include "primitives/rows.h"

namespace ort_ops::cuda {

constexpr int kMostRowThreads = 1024;

struct Team {
  int lanes_log2;

  __device__ int lanes() const { return 1 << lanes_log2; }
  __device__ int lane() const { return threadIdx.x & (lanes() - 1); }
  __device__ int place() const { return threadIdx.x >> lanes_log2; }
  __device__ int per_block() const { return blockDim.x >> lanes_log2; }
  __device__ int64_t index() const { return int64_t{blockIdx.x} * per_block() + place(); }

  // Combines each of the values over the team, in all of its threads. The whole block must call it.
  template <class A, int kCount, class Combine>
  __device__ __forceinline__ void combine(A (&values)[kCount], Combine both) const {
    exchange(values, lanes_log2, both);
    if (lanes_log2 <= kWarpSizeLog2) return;
    __shared__ A of_warps[kCount][kWarpSize];
    const int warp = threadIdx.x / kWarpSize, warps_log2 = lanes_log2 - kWarpSizeLog2;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (threadIdx.x % kWarpSize == 0) of_warps[k][warp] = values[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      values[k] = of_warps[k][(place() << warps_log2) + (threadIdx.x & ((1 << warps_log2) - 1))];
    }
    exchange(values, warps_log2, both);
  }

  template <class A, int kCount>
  __device__ __forceinline__ void add_up(A (&values)[kCount]) const {
    combine(values, [](A a, A b) { return a + b; });
  }

 private:
  template <class A, int kCount, class Combine>
  __device__ __forceinline__ static void exchange(A (&values)[kCount], int steps, Combine both) {
#pragma unroll
    for (int step = 0; step < kWarpSizeLog2 && step < steps; ++step) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) values[k] = both(values[k], __shfl_xor_sync(kAllLanes, values[k], 1 << step));
    }
  }
};

// A launch with a team for each row. Few short rows share one block.
struct RowLaunch {
  Team team;
  int threads;
  int64_t blocks;

  // Many packs for each thread hide the fixed cost of a row, and few keep a row in the cache for a second pass.
  RowLaunch(RowShape shape, int pack_size, int packs_each, int most_lanes_log2) {
    constexpr int kUsualThreads = 128, kBusyThreads = 1 << 16;
    const int64_t rows = greater(shape.rows, 1), packs = ceil_div(shape.width, pack_size);
    const int usual = lesser(ceil_log2(ceil_div(packs, packs_each)), most_lanes_log2);
    // More lanes, for whole cache lines in each load and work for every processor.
    const int wanted = lesser(greater(ceil_log2(ceil_div(kBusyThreads, rows)), 3), 9);
    int lanes_log2 = greater(usual, lesser(wanted, ceil_log2(ceil_div(packs, 4))));
    const bool is_small = rows <= kMostRowThreads >> lanes_log2;
    if (is_small) lanes_log2 = lesser(ceil_log2(shape.width), floor_log2(kMostRowThreads / rows));
    team = {lanes_log2};
    threads = is_small ? kMostRowThreads : greater(1 << lanes_log2, kUsualThreads);
    blocks = ceil_div(rows, threads >> lanes_log2);
  }
};

// Calls `visit(column, values)` on this thread's share of `width` elements from `start` on. values[k] holds input k's
// next elements, a pack of them or one; a null input reads as zeros. values[0] then goes to `out`, unless it is
// nullptr.
template <class T, int kInputs, class Out, class Visit>
__device__ __forceinline__ void sweep(Team team, int64_t start, int64_t width, const T* const (&inputs)[kInputs],
                                      Out out, Visit visit) {
  constexpr bool kWrites = !std::is_same_v<Out, std::nullptr_t>;
  constexpr int kSize = kPackSize<T>, kAtOnce = sizeof(T) == 8 ? 1 : kWrites || kInputs > 1 ? 2 : 4;
  bool aligned = is_aligned(out);
#pragma unroll
  for (const T* input : inputs) aligned = aligned && is_aligned(input);
  const int64_t head = aligned ? lesser(width, -start & (kSize - 1)) : width;
  const int64_t body = (width - head) & -kSize, end = head + body;
  const int step = team.lanes() * kSize;
#pragma unroll 1
  for (int64_t first = head + team.lane() * kSize; first < end; first += kAtOnce * step) {
    Pack<T> packs[kAtOnce][kInputs] = {};
#pragma unroll
    for (int slot = 0; slot < kAtOnce; ++slot) {
#pragma unroll
      for (int k = 0; k < kInputs; ++k) {
        const int64_t column = first + slot * step;
        if (column < end && inputs[k]) packs[slot][k] = Pack<T>::load(inputs[k] + start + column);
      }
    }
#pragma unroll
    for (int slot = 0; slot < kAtOnce; ++slot) {
      const int64_t column = first + slot * step;
      if (column >= end) break;
      Wide<T> values[kInputs][kSize];
#pragma unroll
      for (int i = 0; i < kInputs * kSize; ++i)
        values[i / kSize][i % kSize] = widen(packs[slot][i / kSize].get(i % kSize));
      visit(column, values);
      if constexpr (kWrites) Pack<T>::rounded(values[0]).store(out + start + column);
    }
  }
#pragma unroll 1
  for (int64_t i = team.lane(); i < width - body; i += team.lanes()) {
    const int64_t column = i < head ? i : i + body;
    Wide<T> values[kInputs][1];
#pragma unroll
    for (int k = 0; k < kInputs; ++k) values[k][0] = inputs[k] ? widen(inputs[k][start + column]) : 0;
    visit(column, values);
    if constexpr (kWrites) out[start + column] = narrow<T>(values[0][0]);
  }
}

template <class A, int kInputs, int kSize>
__device__ constexpr int count_of(const A (&)[kInputs][kSize]) {
  return kSize;
}

// One thread's part of a log-sum-exp, in one pass.
template <class A>
class RunningExpSum {
 public:
  template <int kSize>
  __device__ __forceinline__ void add(const A (&values)[kSize]) {
    A next = maximum_, added = 0;
#pragma unroll
    for (A value : values) next = fmax(next, value);
#pragma unroll
    for (A value : values) added += exp_nonpositive(value - next);
    total_ = total_ * exp_nonpositive(maximum_ - next) + added;
    maximum_ = next;
  }

  // The whole block must call it.
  __device__ __forceinline__ LogSumExp<A> over(Team team) const {
    A maximum[] = {maximum_};
    team.combine(maximum, [](A a, A b) { return fmax(a, b); });
    A total[] = {total_ * exp_nonpositive(maximum_ - maximum[0])};
    team.add_up(total);
    return {maximum[0], log(total[0])};
  }

 private:
  A maximum_ = kLowest<A>, total_ = 0;
};

}  // namespace ort_ops::cuda
