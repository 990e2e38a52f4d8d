// Attention on tensor cores. The kernels compile apart from their callers.
#pragma once

#include "ops/attention/problem.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/mma.cuh"

namespace ort_ops::attention {

using namespace cuda::mma;

// Each does nothing, and returns false, if the problem or the GPU does not suit it.
template <class Core>
struct Tiled {
  static bool forward(Cuda& call, const Forward<typename Core::Element>& p);
  static bool backward(Cuda& call, const Backward<typename Core::Element>& p);
};

}  // namespace ort_ops::attention
