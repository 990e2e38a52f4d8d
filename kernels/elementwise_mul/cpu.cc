#include "common/cpu/loops.h"
#include "common/registry.h"
#include "elementwise_mul/operator.h"

namespace ort_ops {

static const Registration<Cpu, ElementwiseMul, ElementwiseMulGrad> registration;

}  // namespace ort_ops
