#include "primitives/cuda/repeater.cuh"

#include <numeric>

#include "primitives/cuda/map.cuh"

namespace ort_ops::cuda {

// Packs that mix values, or are not aligned, take many instructions to put together. If they come round often enough
// to pay for another launch, they are put together once: a table of whole packs that repeats like the operand.
template <class T>
Broadcast<T> tabulated(Cuda& call, const Broadcast<T>& operand) {
  constexpr int64_t kSize = kPackSize<T>, kFewestElements = 1 << 23, kFewestRepeats = 64;
  const Layout& layout = operand.layout;
  const int64_t period = layout.n * layout.post, rows = kSize / std::gcd(period, kSize);
  const bool is_quick = layout.post % kSize == 0 || layout.post > 64 * kSize || (layout.post == 1 && rows == 1);
  // With wider types a pack has few enough values.
  if (sizeof(T) > 2 || is_quick || layout.outer > 1 || layout.large_size() < kFewestElements ||
      layout.pre < kFewestRepeats * rows) {
    return operand;
  }
  const Outputs<T, 1> table{call.scratch<T>(rows * period)};
  launch_map(call, Formula<T, Identity, 1>{{}, table, extent_of(rows * period, table)}, 1, Repeater<T>(operand));
  return {table.data[0], {1, ceil_div(layout.pre, rows), rows * period, 1}};
}

#define INSTANTIATE(T) template Broadcast<T> tabulated(Cuda&, const Broadcast<T>&);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops::cuda
