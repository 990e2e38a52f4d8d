#include "common/cpu/loops.h"
#include "common/registry.h"
#include "sum_to_shape/operator.h"

namespace ort_ops {

static const Registration<Cpu, SumToShape> registration;

}  // namespace ort_ops
