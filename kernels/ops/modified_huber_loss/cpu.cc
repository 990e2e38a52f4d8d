#include "ops/modified_huber_loss/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

static const Registration<Cpu, ModifiedHuberLoss, ModifiedHuberLossGrad> registration;

}  // namespace ort_ops
