#include "ops/modified_huber_loss/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {

static const Registration<Cuda, ModifiedHuberLoss, ModifiedHuberLossGrad> registration;

}  // namespace ort_ops
