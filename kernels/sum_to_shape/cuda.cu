#include "common/cuda/loops.cuh"
#include "common/registry.h"
#include "sum_to_shape/operator.h"

namespace ort_ops {

static const Registration<Cuda, SumToShape> registration;

}  // namespace ort_ops
