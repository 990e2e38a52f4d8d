// Pooling, and its gradient in every mode but max. With a plain sum they serve SequenceExpand too.
// SequencePool's kernels define the loops.
#pragma once

#include "primitives/pooling.h"
#include "primitives/segments.h"

namespace ort_ops {

class Cpu;
class Cuda;

template <class T>
void pool(Cpu& call, const Segments& segments, SequencePooling pooling, const T* x, T* out);
template <class T>
void pool(Cuda& call, const Segments& segments, SequencePooling pooling, const T* x, T* out);

template <class T>
void spread_pooled(Cpu& call, const Segments& segments, SequencePooling pooling, const T* d_out, T* dx);
template <class T>
void spread_pooled(Cuda& call, const Segments& segments, SequencePooling pooling, const T* d_out, T* dx);

}  // namespace ort_ops
