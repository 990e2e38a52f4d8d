#include "activation/operator.h"
#include "common/cpu/map.h"
#include "common/registry.h"

namespace ort_ops {

static const Registration<Cpu, Activation, ActivationGrad> registration;

}  // namespace ort_ops
