// The CPU's summing loop. Only the source of the terms is a template, so operators share the rest.
#pragma once

#include "primitives/cpu/map.h"

namespace ort_ops {
namespace cpu {

// Gives the terms of up to kChunkSize elements, valid until the next call.
template <class A>
struct Terms {
  virtual const A* get(int64_t begin, int count) = 0;

 protected:
  ~Terms() = default;
};

// A way to cut a layout into units of work, each of which yields sums for one of `parts` parts.
struct SumPlan {
  explicit SumPlan(const Layout& layout);

  enum class Method { kSlabs, kRows, kColumns };

  Layout layout;
  Method method;
  int64_t units, unit_size, parts;
  int64_t slabs = 1;                                     // kSlabs: whole [pre, n, post] slabs in a unit
  int64_t pieces = 1;                                    // kRows: units in a run of `post` elements
  int64_t channels = 1, rows = 1, steps = 1, tiles = 1;  // kColumns: a unit reads [rows, channels, post] `steps` times
};

template <class T>
void sum_units(const SumPlan& plan, int64_t first, int64_t last, Terms<Wide<T>>& terms, Sums<T> sums);

template <class A, class Get>
struct TermsFrom final : Terms<A> {
  explicit TermsFrom(Get get) : get_(get) {}
  const A* get(int64_t begin, int count) override { return get_(begin, count); }
  Get get_;
};

}  // namespace cpu

// Sums [outer, pre, n] over `pre`.
template <class T>
void add_parts(Cpu& call, const Layout& layout, const Wide<T>* parts, Sums<T> sums);

// See primitives/operands.h.
template <class T, class Math, int kOutputs, class... Operands>
void sum(Cpu& call, const Layout& layout, Math math, Sums<T> sums, Outputs<T, kOutputs> outputs, Operands... operands) {
  const cpu::SumPlan plan(layout);
  sum_in_parts(call, plan.layout, plan.parts, sums, [&](Sums<T> parts) {
    call.parallel_for(plan.units, plan.unit_size, [&](int64_t first, int64_t last) {
      cpu::Evaluator<T, Math, kOutputs, Operands...> evaluate(layout.large_size(), math, outputs);
      const auto get = [&](int64_t begin, int count) { return evaluate(begin, count, operands...); };
      cpu::TermsFrom<Wide<T>, decltype(get)> terms(get);
      cpu::sum_units(plan, first, last, terms, parts);
    });
  });
}

}  // namespace ort_ops
