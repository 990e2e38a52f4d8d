#include "common/cpu/loops.h"
#include "common/registry.h"
#include "modified_huber_loss/operator.h"

namespace ort_ops {

static const Registration<Cpu, ModifiedHuberLoss, ModifiedHuberLossGrad> registration;

}  // namespace ort_ops
