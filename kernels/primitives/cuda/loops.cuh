// All that an operator's cuda.cu needs.
#pragma once

#include "primitives/cuda/map.cuh"
#include "primitives/cuda/sum.cuh"
#include "primitives/segments.h"

namespace ort_ops {

template <class T>
void expand_segments(Cuda& call, const Segments& segments, const T* x, T* out);

template <class T>
void sum_segments(Cuda& call, const Segments& segments, const T* rows, T* out);

}  // namespace ort_ops
