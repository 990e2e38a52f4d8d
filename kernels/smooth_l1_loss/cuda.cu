#include "common/cuda/loops.cuh"
#include "common/registry.h"
#include "smooth_l1_loss/operator.h"

namespace ort_ops {

static const Registration<Cuda, SmoothL1Loss, SmoothL1LossGrad> registration;

}  // namespace ort_ops
