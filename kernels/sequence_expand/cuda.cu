#include "common/cuda/loops.cuh"
#include "common/registry.h"
#include "sequence_expand/operator.h"

namespace ort_ops {

static const Registration<Cuda, SequenceExpand, SequenceExpandGrad> registration;

}  // namespace ort_ops
