#include "ops/row_softmax/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/rows.h"

namespace ort_ops {
namespace cpu {
namespace {

template <class A>
void softmax_row(Source<A>& x, int64_t start, int64_t width, bool is_log, Sink<A> y) {
  const LogSumExp<A> log_sum = log_sum_exp(x, start, width);
  for_each_chunk(width, [&](int64_t column, int count) {
    const A* values = x(start + column, count);
    if (is_log) return y(start + column, count, [=](int i) { return log_sum.log_probability(values[i]); });
    y(start + column, count, [=](int i) { return log_sum.probability(values[i]); });
  });
}

template <class Slope, class A>
void gradient_row(Source<A>& d_y, Source<A>& y, int64_t start, int64_t width, Sink<A> d_x) {
  double total = 0;
  for_each_chunk(width, [&](int64_t column, int count) {
    const A *values = y(start + column, count), *slopes = d_y(start + column, count);
    total += sum_of<A>(count, [=](int i) { return Slope::term(values[i], slopes[i]); });
  });
  for_each_chunk(width, [&](int64_t column, int count) {
    const A *values = y(start + column, count), *slopes = d_y(start + column, count), rounded = total;
    d_x(start + column, count, [=](int i) { return Slope::gradient(values[i], slopes[i], rounded); });
  });
}

}  // namespace
}  // namespace cpu

template <class T>
void evaluate(Cpu& call, const SoftmaxPass<T>& pass) {
  const int64_t width = pass.shape.width;
  call.parallel_for(pass.shape.rows, width * cpu::kRowCost, [&](int64_t first, int64_t last) {
    cpu::Source<Wide<T>> x(pass.x);
    for (int64_t row = first; row < last; ++row) cpu::softmax_row<Wide<T>>(x, row * width, width, pass.is_log, pass.y);
  });
}

template <class T>
void evaluate(Cpu& call, const SoftmaxGradPass<T>& pass) {
  using A = Wide<T>;
  const int64_t width = pass.shape.width;
  const auto gradient_row =
      pass.is_log ? cpu::gradient_row<SoftmaxSlope<true>, A> : cpu::gradient_row<SoftmaxSlope<false>, A>;
  call.parallel_for(pass.shape.rows, width * cpu::kRowCost, [&](int64_t first, int64_t last) {
    cpu::Source<A> d_y(pass.d_y), y(pass.y);
    for (int64_t row = first; row < last; ++row) gradient_row(d_y, y, row * width, width, pass.d_x);
  });
}

static const Registration<Cpu, RowSoftmax, RowSoftmaxGrad> registration;

}  // namespace ort_ops
