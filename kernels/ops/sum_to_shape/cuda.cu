#include "ops/sum_to_shape/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {

static const Registration<Cuda, SumToShape> registration;

}  // namespace ort_ops
