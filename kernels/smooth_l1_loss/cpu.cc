#include "common/cpu/loops.h"
#include "common/registry.h"
#include "smooth_l1_loss/operator.h"

namespace ort_ops {

static const Registration<Cpu, SmoothL1Loss, SmoothL1LossGrad> registration;

}  // namespace ort_ops
