#include "activation/operator.h"
#include "common/cuda/map.cuh"
#include "common/registry.h"

namespace ort_ops {

static const Registration<Cuda, Activation, ActivationGrad> registration;

}  // namespace ort_ops
