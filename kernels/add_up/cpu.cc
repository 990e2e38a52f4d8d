#include "add_up/operator.h"
#include "common/cpu/loops.h"
#include "common/registry.h"

namespace ort_ops {

static const Registration<Cpu, AddUp> registration;

}  // namespace ort_ops
