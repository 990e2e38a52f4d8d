#include "ops/add_up/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

static const Registration<Cpu, AddUp> registration;

}  // namespace ort_ops
