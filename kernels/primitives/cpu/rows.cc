#include "primitives/cpu/rows.h"

namespace ort_ops::cpu {
namespace {

// The largest of the values and `floor`, passing over NaN.
template <class A>
A largest(const A* values, int count, A floor) {
  typedef A Vector __attribute__((vector_size(16), aligned(alignof(A)), may_alias));
  constexpr int kLanes = sizeof(Vector) / sizeof(A), kChains = 4;
  int i = 0;
  if (count >= kLanes * kChains) {
    Vector chains[kChains];
    for (Vector& chain : chains) chain = Vector{} + floor;
    for (; i + kLanes * kChains <= count; i += kLanes * kChains) {
      for (int k = 0; k < kChains; ++k) {
        const Vector next = reinterpret_cast<const Vector*>(values + i)[k];
        chains[k] = next > chains[k] ? next : chains[k];
      }
    }
    for (int k = 1; k < kChains; ++k) chains[0] = chains[k] > chains[0] ? chains[k] : chains[0];
    for (int lane = 0; lane < kLanes; ++lane) floor = greater(floor, chains[0][lane]);
  }
  for (; i < count; ++i) floor = greater(floor, values[i]);
  return floor;
}

}  // namespace

template <class A>
LogSumExp<A> log_sum_exp(Source<A>& x, int64_t start, int64_t width) {
  A maximum = kLowest<A>;
  double total = 0;
  for_each_chunk(width, [&](int64_t column, int count) {
    const A* values = x(start + column, count);
    const A next = largest(values, count, maximum);
    if (column > 0 && next != maximum) total *= exp_nonpositive(double{maximum} - next);
    total += sum_of<A>(count, [=](int i) { return exp_nonpositive(values[i] - next); });
    maximum = next;
  });
  return {maximum, std::log(static_cast<A>(total))};
}

template LogSumExp<float> log_sum_exp(Source<float>&, int64_t, int64_t);
template LogSumExp<double> log_sum_exp(Source<double>&, int64_t, int64_t);

}  // namespace ort_ops::cpu
