// Groups updates with a stable radix sort of their target rows.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/scatter.h"

namespace ort_ops::cuda {

struct alignas(16) Item {
  int64_t row, source;
};

// Also writes the offsets of the rows' runs. Bad indices sort last, beyond the last offset.
const Item* sort_by_row(Cuda& call, const Scatter& scatter, int64_t* offsets);

}  // namespace ort_ops::cuda
