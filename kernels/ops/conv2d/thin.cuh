// Convolutions of an image with few channels, such as a network's first, on tensor cores.
//
// cuDNN pads the channels and copies the image. Here the products gather straight from a
// tile of the image in shared memory. They are in TF32, which holds both half types exactly.
#pragma once

#include "ops/conv2d/thin_kernels.cuh"
#include "primitives/cuda/sum.cuh"

namespace ort_ops::cuda::thin {

template <class T>
bool suits(const Convolution& conv, const T* outputs) {
  constexpr int kMostFilters = 1 << 16;
  const auto fits = [](const Slide& s) { return s.dilation == 1 && s.stride <= kMostStride && s.taps <= kMostTaps; };
  if (!fits(conv.windows.down) || !fits(conv.windows.across) || conv.groups > 1 || conv.channels > kMostChannels)
    return false;
  static_assert(kMostChannels * kMostTaps * kMostTaps <= kMostDepth);
  if (conv.filters % kPackSize<T> || conv.filters > kMostFilters) return false;
  if (!is_aligned(outputs) || (sizeof(T) == 4 && !conv.tf32)) return false;
  cudaFuncAttributes compiled;
  Cuda::check_cuda(cudaFuncGetAttributes(&compiled, sum_over_squares<T>));
  return compiled.ptxVersion >= 80;
}

// Each of these returns false, having done nothing, for a convolution or a GPU that it does not suit.

template <class T>
bool output(Cuda& call, const Convolution& conv, const T* x, const float* w, T* y) {
  if (!suits(conv, y)) return false;
  const Tiling tiling(conv);
  const int words = tiling.steps * kStep * (kFilters + 1) + kStep + tiling.tile_words();
  call.launch_with_shared(multiply_squares<T>, tiling.blocks(), kBlockThreads, 4 * words, tiling, x, w, y);
  return true;
}

template <class T>
bool weight_gradient(Cuda& call, const Convolution& conv, const T* dy, const T* x, float* d_w) {
  if (!suits(conv, dy)) return false;
  const Tiling tiling(conv);
  const Layout layout{1, tiling.parts, conv.filters * conv.depth(), 1};
  float* partial = call.scratch<float>(layout.large_size());
  call.launch_with_shared(sum_over_squares<T>, tiling.blocks(), kBlockThreads,
                          2 * sizeof(Slab<T>) + 4 * tiling.tile_words(), tiling, dy, x, partial);
  add_parts(call, layout, partial, Sums<float>{d_w});
  return true;
}

}  // namespace ort_ops::cuda::thin
