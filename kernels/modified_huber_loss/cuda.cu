#include "common/cuda/loops.cuh"
#include "common/registry.h"
#include "modified_huber_loss/operator.h"

namespace ort_ops {

static const Registration<Cuda, ModifiedHuberLoss, ModifiedHuberLossGrad> registration;

}  // namespace ort_ops
