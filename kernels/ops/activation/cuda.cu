#include "ops/activation/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/map.cuh"

namespace ort_ops {

static const Registration<Cuda, Activation, ActivationGrad> registration;

}  // namespace ort_ops
