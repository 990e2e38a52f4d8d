// The cross-entropy of a band of logits on the CPU.
#pragma once

#include "ops/linear/cross_entropy.h"
#include "primitives/cpu/rows.h"

namespace ort_ops {
namespace cpu {

// `logits` reads the row, and `in_place` writes over it.
template <class T, class A>
void score_row(const LogitBand<T>& band, int64_t row, Source<A>& logits, const Sink<A>& in_place) {
  const int64_t start = row * band.stride, label = band.labels[row];
  const A factor = band.factor(row);
  if (!band.is_valid(label)) {
    if (band.losses) band.losses[row] = band.weight(label);
    return for_each_chunk(
        band.classes, [&](int64_t column, int count) { in_place(start + column, count, [=](int) { return factor; }); });
  }
  for_each_chunk(band.cap ? band.classes : 0, [&](int64_t column, int count) {
    const A* values = logits(start + column, count);
    in_place(start + column, count, [=](int i) { return band.capped(values[i]); });
  });
  const LogSumExp<A> log_sum = log_sum_exp(logits, start, band.classes);
  if (band.losses) band.losses[row] = -log_sum.log_probability(*logits(start + label, 1));
  for_each_chunk(band.wants_slopes ? band.classes : 0, [&](int64_t column, int count) {
    const A* values = logits(start + column, count);
    const int own = greater(lesser(label - column, count), -1);
    const auto slope = [=](int i) { return (log_sum.probability(values[i]) - (i == own)) * factor; };
    if (!band.cap) return in_place(start + column, count, slope);
    in_place(start + column, count, [=](int i) { return slope(i) * band.slope_of_cap(values[i]); });
  });
}

}  // namespace cpu

template <class T>
void score(Cpu& call, const LogitBand<T>& band) {
  call.parallel_for(band.rows, band.classes * cpu::kRowCost, [&](int64_t first, int64_t last) {
    cpu::Source<Wide<T>> logits(band.logits);
    for (int64_t row = first; row < last; ++row) cpu::score_row(band, row, logits, cpu::Sink<Wide<T>>(band.logits));
  });
}

}  // namespace ort_ops
