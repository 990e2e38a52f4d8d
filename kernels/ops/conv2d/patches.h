// Convolutions on the CPU as products with patches of the image, a cache-sized block at a time. A is float or double.
#pragma once

#include "ops/conv2d/operator.h"
#include "primitives/cpu/device.h"

namespace ort_ops::cpu {

template <class A>
void convolve_patches(Cpu& call, const Convolution& conv, const A* x, const A* w, A* y);

template <class A>
void image_gradient_by_patches(Cpu& call, const Convolution& conv, const A* dy, const A* w, A* d_x);

template <class A>
void weight_gradient_by_patches(Cpu& call, const Convolution& conv, const A* dy, const A* x, A* d_w);

}  // namespace ort_ops::cpu
