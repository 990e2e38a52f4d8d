#include "ops/batch_product/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/batched_product.h"

namespace ort_ops {

static const Registration<Cpu, BatchProduct> registration;

}  // namespace ort_ops
