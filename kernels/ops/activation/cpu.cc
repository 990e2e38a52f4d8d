#include "ops/activation/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/map.h"

namespace ort_ops {

static const Registration<Cpu, Activation, ActivationGrad> registration;

}  // namespace ort_ops
