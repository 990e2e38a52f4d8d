// All that an operator's cpu.cc needs.
#pragma once

#include "primitives/cpu/map.h"
#include "primitives/cpu/sum.h"
#include "primitives/segments.h"

namespace ort_ops {

template <class T>
void expand_segments(Cpu& call, const Segments& segments, const T* x, T* out);

template <class T>
void sum_segments(Cpu& call, const Segments& segments, const T* rows, T* out);

}  // namespace ort_ops
