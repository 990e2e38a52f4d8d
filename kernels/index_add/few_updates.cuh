#pragma once

#include "common/cuda/device.cuh"
#include "index_add/operator.h"

namespace ort_ops::cuda {

constexpr int64_t kFewUpdates = 8192;  // beyond which a radix sort is faster

// Adds up to kFewUpdates updates in two launches: to zeros if `clear`, or else to what `out` holds.
template <class T>
void add_few_updates(Cuda& call, const Scatter& scatter, const T* updates, bool clear, T* out);

}  // namespace ort_ops::cuda
