#pragma once

#include "ops/sequence_repeat/operator.h"
#include "primitives/cuda/device.cuh"

namespace ort_ops {

Copies plan_copies(Cuda& call, Copies copies);
void write_repeated_offsets(Cuda& call, const Copies& copies, int64_t count, int64_t* offsets);

}  // namespace ort_ops
