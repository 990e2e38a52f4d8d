// 3 x 3 convolutions on the CPU with a quarter of the multiplications: 36 products of matrices, between transforms.
#pragma once

#include "ops/conv2d/operator.h"
#include "primitives/cpu/device.h"

namespace ort_ops::cpu::winograd {

// Whether the functions below apply, and are the faster way.
bool suits(const Convolution& conv);

void convolve(Cpu& call, const Convolution& conv, const float* x, const float* w, float* y);
void image_gradient(Cpu& call, const Convolution& conv, const float* dy, const float* w, float* d_x);
void weight_gradient(Cpu& call, const Convolution& conv, const float* dy, const float* x, float* d_w);

}  // namespace ort_ops::cpu::winograd
