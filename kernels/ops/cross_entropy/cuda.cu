#include "ops/cross_entropy/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/rows.cuh"

namespace ort_ops {
namespace cuda {
namespace {

struct Totals {
  double loss, count;
};

// The whole block must call these two.
__device__ __forceinline__ Totals add_up_block(Totals own) {
  double sums[] = {own.loss, own.count};
  Team{31 - __clz(blockDim.x)}.add_up(sums);
  return {sums[0], sums[1]};
}

template <class A>
__device__ __forceinline__ A sum_of_class_weights(Team team, const Targets<A>& targets) {
  if (!targets.class_weights || !targets.smoothing) return targets.classes;
  A total[] = {0};
#pragma unroll 1
  for (int64_t column = team.lane(); column < targets.classes; column += team.lanes()) {
    total[0] += targets.class_weights[column];
  }
  team.add_up(total);
  return total[0];
}

__device__ __forceinline__ void finish(Totals totals, double* mean, double* count) {
  *mean = totals.loss / divisor_of(totals.count);
  *count = totals.count;
}

// A lone block gets no `parts`, and finishes by itself.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    cross_entropy_kernel(Team team, CrossEntropyPass<T> pass, Totals* parts) {
  using A = Wide<T>;
  const Targets<A>& targets = pass.targets;
  const int64_t row = team.index(), start = row * targets.shape.width;
  const RowTarget<A> target = row < targets.shape.rows ? targets.of_row(row) : RowTarget<A>{};
  const A chosen = target.counts ? widen(pass.x[start + target.label]) : 0;
  RunningExpSum<A> running;
  A excess[] = {0};
  sweep<T>(team, start, target.counts ? targets.classes : 0, {pass.x}, nullptr, [&](int64_t column, auto& values) {
    running.add(values[0]);
    if (!targets.smoothing) return;
#pragma unroll
    for (int i = 0; i < count_of(values); ++i) excess[0] += targets.class_weight(column + i) * (chosen - values[0][i]);
  });
  const LogSumExp<A> log_sum = running.over(team);
  if (targets.smoothing) team.add_up(excess);
  const A all_weights = sum_of_class_weights(team, targets);
  Totals own{};
  if (team.lane() == 0 && row < targets.shape.rows) {
    if (pass.log_sums) pass.log_sums[row] = target.counts ? log_sum : LogSumExp<A>{};
    if (target.counts) own = {target.loss(-log_sum.log_probability(chosen), excess[0], all_weights), target.share};
  }
  if (team.per_block() > 1) own = add_up_block(own);
  if (threadIdx.x > 0) return;
  if (parts) {
    parts[blockIdx.x] = own;
  } else {
    finish(own, pass.mean, pass.count);
  }
}

__global__ void __launch_bounds__(kMostRowThreads)
    cross_entropy_mean_kernel(const Totals* parts, int64_t part_count, double* mean, double* count) {
  Totals own{};
#pragma unroll 4
  for (int64_t part = threadIdx.x; part < part_count; part += kMostRowThreads) {
    own.loss += parts[part].loss;
    own.count += parts[part].count;
  }
  own = add_up_block(own);
  if (threadIdx.x == 0) finish(own, mean, count);
}

template <class T>
__global__ void __launch_bounds__(kMostRowThreads) cross_entropy_grad_kernel(Team team, CrossEntropyGradPass<T> pass) {
  using A = Wide<T>;
  const Targets<A>& targets = pass.targets;
  const A all_weights = sum_of_class_weights(team, targets);
  const int64_t row = team.index(), start = row * targets.shape.width;
  if (row >= targets.shape.rows) return;
  const RowTarget<A> target = targets.of_row(row);
  const A factor = target.counts ? static_cast<A>(*pass.d_mean) / static_cast<A>(divisor_of(*pass.count)) : 0;
  // An ignored row is not read: with these, its zeros give zeros.
  const RowSlope<A> slope(target, target.counts ? pass.log_sums[row] : LogSumExp<A>{}, all_weights, factor);
  const bool is_weighted = targets.class_weights && targets.smoothing;
  sweep<T>(team, start, targets.classes, {target.counts ? pass.x : nullptr}, pass.d_x,
           [&](int64_t column, auto& values) {
             const uint64_t label = target.label - column;
             if (is_weighted || label < count_of(values)) {
#pragma unroll
               for (int i = 0; i < count_of(values); ++i) {
                 values[0][i] = slope(values[0][i], is_weighted ? targets.class_weights[column + i] : 1, i == label);
               }
             } else {
#pragma unroll
               for (A& value : values[0]) value = slope(value, 1, false);
             }
           });
#pragma unroll 1
  for (int64_t column = targets.classes + team.lane(); column < targets.shape.width; column += team.lanes()) {
    pass.d_x[start + column] = T{};
  }
}

}  // namespace
}  // namespace cuda

template <class T>
void evaluate(Cuda& call, const CrossEntropyPass<T>& pass) {
  using namespace cuda;
  const RowLaunch launch(pass.targets.shape, kPackSize<T>, /*packs_each=*/16, /*most_lanes_log2=*/7);
  Totals* parts = launch.blocks > 1 ? call.scratch<Totals>(launch.blocks) : nullptr;
  call.launch(cross_entropy_kernel<T>, launch.blocks, launch.threads, launch.team, pass, parts);
  if (parts) call.launch(cross_entropy_mean_kernel, 1, kMostRowThreads, parts, launch.blocks, pass.mean, pass.count);
}

template <class T>
void evaluate(Cuda& call, const CrossEntropyGradPass<T>& pass) {
  using namespace cuda;
  const RowLaunch launch(pass.targets.shape, kPackSize<T>, /*packs_each=*/4, /*most_lanes_log2=*/9);
  call.launch(cross_entropy_grad_kernel<T>, launch.blocks, launch.threads, launch.team, pass);
}

static const Registration<Cuda, CrossEntropy, CrossEntropyGrad> registration;

}  // namespace ort_ops
