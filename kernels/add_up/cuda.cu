#include "add_up/operator.h"
#include "common/cuda/loops.cuh"
#include "common/registry.h"

namespace ort_ops {

static const Registration<Cuda, AddUp> registration;

}  // namespace ort_ops
