#include "common/cpu/loops.h"
#include "common/registry.h"
#include "sequence_expand/operator.h"

namespace ort_ops {

static const Registration<Cpu, SequenceExpand, SequenceExpandGrad> registration;

}  // namespace ort_ops
