#include "common/cuda/loops.cuh"
#include "common/registry.h"
#include "elementwise_mul/operator.h"

namespace ort_ops {

static const Registration<Cuda, ElementwiseMul, ElementwiseMulGrad> registration;

}  // namespace ort_ops
