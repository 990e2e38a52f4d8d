// The CPU's elementwise loop.
#pragma once

#include <atomic>
#include <utility>

#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"
#include "primitives/cpu/isa.h"

namespace ort_ops {
namespace cpu {

// A functor may have `accepts`, to say which values are valid.
template <class Math, class... Values>
auto accepts(int, const Math& math, Values... values) -> decltype(math.accepts(values...)) {
  return math.accepts(values...);
}

template <class Math, class... Values>
bool accepts(long, const Math&, Values...) {
  return true;
}

template <class A, int kCount>
void store_results(const Results<A, kCount> results, Chunk<A>* chunks, int index) {
  for (int k = 0; k < kCount; ++k) chunks[k].values[index] = results.values[k];
}

// Returns whether `math` accepted every element.
template <class A, class Math, class... Inputs>
bool apply(const Math& shared_math, int count, Chunk<A>* results, Inputs... inputs) {
  int rejected = 0;
  vectorized([=, &shared_math, &rejected] {
    const Math math = shared_math;
    int any_rejected = 0;
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      any_rejected |= !accepts(0, math, inputs[i]...);
      store_results(math(inputs[i]...), results, i);
    }
    rejected = any_rejected;
  });
  return !rejected;
}

// One thread's buffers for computing a formula chunk by chunk.
template <class T, class Math, int kOutputs, class... Operands>
class Evaluator {
  using A = Wide<T>;

 public:
  Evaluator(int64_t size, const Math& math, const Outputs<T, kOutputs>& outputs)
      : math_(math), outputs_(outputs), streaming_(should_stream<T>(size)) {}

  // Writes the outputs for up to kChunkSize elements, and returns their terms if the formula has any.
  const A* operator()(int64_t begin, int count, const Operands&... operands) {
    if constexpr (std::is_same_v<Math, Identity> && kOutputs == 0) {
      return read(operands..., begin, count, inputs_[0]);
    } else {
      compute(std::index_sequence_for<Operands...>{}, begin, count, operands...);
      for (int k = 0; k < kOutputs; ++k) {
        if (outputs_.data[k]) write(results_[k].values, count, outputs_.data[k] + begin, streaming_);
      }
      return results_[kOutputs].values;
    }
  }

  bool all_accepted() const { return all_accepted_; }

 private:
  template <size_t... kIndices>
  void compute(std::index_sequence<kIndices...>, int64_t begin, int count, const Operands&... operands) {
    all_accepted_ &= apply(math_, count, results_, read(operands, begin, count, inputs_[kIndices])...);
  }

  Chunk<A> inputs_[sizeof...(Operands)], results_[kOutputs + 1];
  Math math_;
  Outputs<T, kOutputs> outputs_;
  bool streaming_, all_accepted_ = true;
};

}  // namespace cpu

// See primitives/operands.h. Returns whether `math` accepted every element.
template <class T, class Math, int kOutputs, class... Operands>
bool map(Cpu& call, int64_t size, Math math, Outputs<T, kOutputs> outputs, Operands... operands) {
  constexpr int64_t kStripSize = 32 * cpu::kChunkSize;
  const int64_t bands = most_bands(operands...), strips_per_band = ceil_div(size, kStripSize * bands);
  std::atomic<bool> all_accepted{true};
  call.parallel_for(bands * strips_per_band, kStripSize, [&](int64_t first, int64_t last) {
    cpu::Evaluator<T, Math, kOutputs, Operands...> evaluate(size, math, outputs);
    for (int64_t strip = first; strip < last; ++strip) {
      const int64_t begin = (strip % bands * strips_per_band + strip / bands) * kStripSize;
      const int64_t end = lesser(begin + kStripSize, size);
      for (int64_t i = begin; i < end; i += cpu::kChunkSize) evaluate(i, lesser(cpu::kChunkSize, end - i), operands...);
    }
    if (!evaluate.all_accepted()) all_accepted = false;
  });
  return all_accepted;
}

}  // namespace ort_ops
