#include "ops/cross_entropy/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/rows.h"

namespace ort_ops {
namespace cpu {
namespace {

template <class A>
A sum_of_class_weights(const Targets<A>& targets) {
  if (!targets.class_weights) return targets.classes;
  double total = 0;
  for (int64_t column = 0; column < targets.classes; ++column) total += targets.class_weights[column];
  return total;
}

template <class A>
A row_loss(Source<A>& x, const Targets<A>& targets, int64_t row, A all_weights, LogSumExp<A>& log_sum) {
  const RowTarget<A> target = targets.of_row(row);
  if (!target.counts) return 0;
  const int64_t start = row * targets.shape.width;
  log_sum = log_sum_exp(x, start, targets.classes);
  const A chosen = *x(start + target.label, 1);
  double excess = 0;
  Chunk<A> ones;
  for_each_chunk(targets.smoothing ? targets.classes : 0, [&](int64_t column, int count) {
    const A *values = x(start + column, count),
            *weights = read(DenseOrOnes<A>{targets.class_weights}, column, count, ones);
    excess += sum_of<A>(count, [=](int i) { return weights[i] * (chosen - values[i]); });
  });
  return target.loss(-log_sum.log_probability(chosen), excess, all_weights);
}

template <class A>
void row_gradient(Source<A>& x, const Targets<A>& targets, int64_t row, A all_weights, A factor, LogSumExp<A> log_sum,
                  Sink<A> d_x) {
  const RowTarget<A> target = targets.of_row(row);
  const RowSlope<A> slope(target, log_sum, all_weights, factor);
  const int64_t start = row * targets.shape.width, live = target.counts ? targets.classes : 0;
  Chunk<A> ones;
  const A* weights = nullptr;
  for_each_chunk(live, [&](int64_t column, int count) {
    if (targets.class_weights || !weights) weights = read(DenseOrOnes<A>{targets.class_weights}, column, count, ones);
    const A* values = x(start + column, count);
    const int label = greater(lesser(target.label - column, count), -1);
    d_x(start + column, count, [=](int i) { return slope(values[i], weights[i], i == label); });
  });
  for_each_chunk(targets.shape.width - live,
                 [&](int64_t column, int count) { d_x(start + live + column, count, [](int) { return A{0}; }); });
}

// A short row takes as long as this many more elements would.
constexpr int64_t kRowOverhead = 64;

}  // namespace
}  // namespace cpu

template <class T>
void evaluate(Cpu& call, const CrossEntropyPass<T>& pass) {
  using A = Wide<T>;
  const auto [rows, width] = pass.targets.shape;
  const A all_weights = cpu::sum_of_class_weights(pass.targets);
  A* losses = call.scratch<A>(rows);
  call.parallel_for(rows, (width + cpu::kRowOverhead) * cpu::kRowCost, [&](int64_t first, int64_t last) {
    cpu::Source<A> x(pass.x);
    for (int64_t row = first; row < last; ++row) {
      LogSumExp<A> log_sum{};
      losses[row] = cpu::row_loss(x, pass.targets, row, all_weights, log_sum);
      if (pass.log_sums) pass.log_sums[row] = log_sum;
    }
  });
  double total = 0, count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    total += losses[row];
    count += pass.targets.of_row(row).share;
  }
  *pass.mean = total / divisor_of(count);
  *pass.count = count;
}

template <class T>
void evaluate(Cpu& call, const CrossEntropyGradPass<T>& pass) {
  using A = Wide<T>;
  const auto [rows, width] = pass.targets.shape;
  const A all_weights = cpu::sum_of_class_weights(pass.targets), factor = *pass.d_mean / divisor_of(*pass.count);
  call.parallel_for(rows, (width + cpu::kRowOverhead) * cpu::kRowCost, [&](int64_t first, int64_t last) {
    cpu::Source<A> x(pass.x);
    for (int64_t row = first; row < last; ++row) {
      cpu::row_gradient<A>(x, pass.targets, row, all_weights, factor, pass.log_sums[row], pass.d_x);
    }
  });
}

static const Registration<Cpu, CrossEntropy, CrossEntropyGrad> registration;

}  // namespace ort_ops
