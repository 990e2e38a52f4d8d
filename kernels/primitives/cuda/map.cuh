// CUDA's elementwise loop.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/cuda/formula.cuh"

namespace ort_ops {
namespace cuda {

constexpr int kMapSlots = 2;

template <class Formula, class... Operands>
__global__ void __launch_bounds__(kThreads)
    map_kernel(Divisor<int> bands, int tiles_per_band, Formula formula, Operands... operands) {
  int tile = blockIdx.x;
  const int band = bands.split(tile);
  tile += band * tiles_per_band;
  Slots<kMapSlots> slots;
#pragma unroll
  for (int slot = 0; slot < kMapSlots; ++slot) {
    slots.index[slot] = ((int64_t{tile} * kMapSlots + slot) * kThreads + threadIdx.x) * Formula::kSize;
    slots.active[slot] = slots.index[slot] < formula.extent.size;
    slots.owned[slot] = true;
  }
  formula.evaluate(slots, nullptr, operands...);
}

template <class T, class Math, int kOutputs, class... Operands>
void launch_map(Cuda& call, const Formula<T, Math, kOutputs>& formula, int64_t bands, const Operands&... operands) {
  const int64_t tiles_per_band = ceil_div(formula.extent.size, bands * kMapSlots * kThreads * kPackSize<T>);
  call.launch(map_kernel<Formula<T, Math, kOutputs>, Operands...>, bands * tiles_per_band, kThreads, bands,
              tiles_per_band, formula, operands...);
}

}  // namespace cuda

// See primitives/operands.h. Always true, since only the host could report a value that `math` does not accept.
template <class T, class Math, int kOutputs, class... Operands>
bool map(Cuda& call, int64_t size, Math math, Outputs<T, kOutputs> outputs, Operands... operands) {
  using namespace cuda;
  const Formula<T, Math, kOutputs> formula{math, outputs, extent_of(size, outputs, operands...)};
  launch_map(call, formula, most_bands(operands...), for_device(call, operands)...);
  return true;
}

}  // namespace ort_ops
