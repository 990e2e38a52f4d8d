#include "ops/add_up/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {

static const Registration<Cuda, AddUp> registration;

}  // namespace ort_ops
