#include "ops/batch_product/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/batched_product.cuh"

namespace ort_ops {

static const Registration<Cuda, BatchProduct> registration;

}  // namespace ort_ops
