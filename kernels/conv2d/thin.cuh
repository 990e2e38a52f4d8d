// Convolutions of an image with few channels, such as a network's first, on tensor cores.
//
// cuDNN pads the channels and copies the image. Here the products gather straight from a
// tile of the image in shared memory. They are in TF32, which holds both half types exactly.
#pragma once

#include "common/cuda/device.cuh"
#include "conv2d/operator.h"

namespace ort_ops::cuda {

// Each returns false, having done nothing, for a convolution or a GPU that it does not suit.
template <class T>
bool thin_output(Cuda& call, const Convolution& conv, const T* x, const float* w, T* y);

template <class T>
bool thin_weight_gradient(Cuda& call, const Convolution& conv, const T* dy, const T* x, float* d_w);

}  // namespace ort_ops::cuda
