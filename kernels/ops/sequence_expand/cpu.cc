#include "ops/sequence_expand/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

static const Registration<Cpu, SequenceExpand, SequenceExpandGrad> registration;

}  // namespace ort_ops
