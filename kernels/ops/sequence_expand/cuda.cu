#include "ops/sequence_expand/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {

static const Registration<Cuda, SequenceExpand, SequenceExpandGrad> registration;

}  // namespace ort_ops
