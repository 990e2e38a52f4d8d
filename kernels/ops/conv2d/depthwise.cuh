// Depthwise convolutions, for which cuDNN has only slow deterministic kernels.
#pragma once

#include "ops/conv2d/operator.h"
#include "primitives/cuda/device.cuh"

namespace ort_ops::cuda::depthwise {

// Whether the functions below take the convolution, on tensors at these addresses.
bool suits(const Convolution& conv, std::initializer_list<const void*> tensors);

template <class T>
void output(Cuda& call, const Convolution& conv, const T* x, const float* w, T* y);

template <class T>
void image_gradient(Cuda& call, const Convolution& conv, const T* dy, const float* w, T* d_x);

template <class T>
void weight_gradient(Cuda& call, const Convolution& conv, const T* dy, const T* x, float* d_w);

}  // namespace ort_ops::cuda::depthwise
