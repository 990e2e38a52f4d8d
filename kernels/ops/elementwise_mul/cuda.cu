#include "ops/elementwise_mul/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {

static const Registration<Cuda, ElementwiseMul, ElementwiseMulGrad> registration;

}  // namespace ort_ops
