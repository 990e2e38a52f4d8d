#include "ops/elementwise_mul/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

static const Registration<Cpu, ElementwiseMul, ElementwiseMulGrad> registration;

}  // namespace ort_ops
