#include "ops/sum_to_shape/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

static const Registration<Cpu, SumToShape> registration;

}  // namespace ort_ops
