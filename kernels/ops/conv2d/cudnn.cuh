// Convolutions by cuDNN. An engine is chosen by heuristics, among the deterministic ones, so every run has the same
// bits.
#pragma once

#include "ops/conv2d/operator.h"
#include "primitives/cuda/device.cuh"

namespace ort_ops::cudnn {

// Which of the three tensors is computed from the other two.
enum class Result { kImage, kFilter, kOutput };

// All are channels-last, the filter too.
struct Tensors {
  ElementType type;
  const void *image, *filter, *output;
};

// Returns false if cuDNN has no engine for it. The padding must be equal on both sides.
bool run(Cuda& call, const Convolution& conv, Result result, const Tensors& tensors);

}  // namespace ort_ops::cudnn
