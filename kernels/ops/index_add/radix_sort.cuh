// Groups updates with a stable radix sort of their target rows.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/scatter.h"

namespace ort_ops::cuda {

struct alignas(16) Item {
  int64_t row, source;
};

// Bad indices sort last, beyond the last offset.
struct Sorted {
  const Item* items;
  const int64_t* offsets;  // of each row's run
};

Sorted sort_by_row(Cuda& call, const Scatter& scatter);

}  // namespace ort_ops::cuda
