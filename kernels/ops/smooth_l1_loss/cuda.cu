#include "ops/smooth_l1_loss/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {

static const Registration<Cuda, SmoothL1Loss, SmoothL1LossGrad> registration;

}  // namespace ort_ops
