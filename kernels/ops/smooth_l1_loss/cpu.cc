#include "ops/smooth_l1_loss/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

static const Registration<Cpu, SmoothL1Loss, SmoothL1LossGrad> registration;

}  // namespace ort_ops
