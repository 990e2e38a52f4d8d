// Wide stand-ins for whole tensors, so that a long loop is compiled once for float32 and both half types.
#pragma once

#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"

namespace ort_ops::cpu {

// Null stays null, and a wide tensor stands for itself.
template <class T>
class Widened {
  using A = Wide<T>;

 public:
  explicit Widened(Cpu& call) : call_(call) {}

  const A* input(const T* values, int64_t count) {
    if constexpr (std::is_same_v<T, A>) {
      return values;
    } else {
      A* wide = call_.scratch<A>(values ? count : 0);
      if (wide)
        call_.parallel_for(count, 1, [&](int64_t i, int64_t end) { widen_chunk(values + i, end - i, wide + i); });
      return wide;
    }
  }

  A* output(T* values, int64_t count) {
    if constexpr (std::is_same_v<T, A>) {
      return values;
    } else {
      return values ? outputs_.emplace_back(Output{call_.scratch<A>(count), values, count}).wide : nullptr;
    }
  }

  // Rounds each output into its tensor.
  void finish() {
    for (const Output& each : outputs_) {
      call_.parallel_for(each.count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i += kChunkSize)
          write(each.wide + i, lesser(kChunkSize, end - i), each.values + i, false);
      });
    }
  }

 private:
  struct Output {
    A* wide;
    T* values;
    int64_t count;
  };

  Cpu& call_;
  std::vector<Output> outputs_;
};

}  // namespace ort_ops::cpu
