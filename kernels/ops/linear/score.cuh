// The cross-entropy of a band of logits on CUDA.
#pragma once

#include "ops/linear/cross_entropy.h"
#include "primitives/cuda/rows.cuh"

namespace ort_ops {
namespace cuda {

template <class T>
__global__ void __launch_bounds__(kMostRowThreads) score_kernel(Team team, LogitBand<T> band) {
  using A = Wide<T>;
  const int64_t row = team.index(), start = row * band.stride, label = row < band.rows ? band.labels[row] : -1;
  const T* logits = band.is_valid(label) ? band.logits : nullptr;
  const auto cap_all = [&](auto& values) {
    if (!band.cap) return;
#pragma unroll
    for (A& value : values) value = band.capped(value);
  };
  A chosen[] = {logits && team.lane() == 0 ? widen(logits[start + label]) : 0};
  cap_all(chosen);
  RunningExpSum<A> running;
  sweep<T>(team, start, logits ? band.classes : 0, {logits}, nullptr, [&](int64_t, auto& values) {
    cap_all(values[0]);
    running.add(values[0]);
  });
  const LogSumExp<A> found = running.over(team), log_sum = logits ? found : LogSumExp<A>{};
  __syncthreads();  // the label's logit has been read
  if (row >= band.rows) return;
  if (band.losses && team.lane() == 0)
    band.losses[row] = logits ? -log_sum.log_probability(chosen[0]) : band.weight(label);
  const A factor = band.factor(row);
  sweep<T>(team, start, band.wants_slopes ? band.classes : 0, {logits}, band.logits, [&](int64_t column, auto& values) {
    const int own = greater(lesser(label - column, count_of(values)), -1);
    cap_all(values[0]);
#pragma unroll
    for (int i = 0; i < count_of(values); ++i) {
      const A slope = (log_sum.probability(values[0][i]) - (i == own)) * factor;
      values[0][i] = band.cap ? slope * band.slope_of_cap(values[0][i]) : slope;
    }
  });
}

}  // namespace cuda

template <class T>
void score(Cuda& call, const LogitBand<T>& band) {
  using namespace cuda;
  // Few rows are under way at once, so that the second pass finds each in the cache.
  const RowLaunch launch({band.rows, band.classes}, kPackSize<T>, /*packs_each=*/4, /*most_lanes_log2=*/10);
  call.launch(score_kernel<T>, launch.blocks, launch.threads, launch.team, band);
}

}  // namespace ort_ops
