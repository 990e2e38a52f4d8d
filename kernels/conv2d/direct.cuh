// Plain, slow convolutions for what cuDNN has no engine for. All tensors are channels-last, the filter too.
#pragma once

#include "common/cuda/fold.cuh"
#include "conv2d/layouts.cuh"

namespace ort_ops::cuda {

struct Element {
  int image, row, column, channel;

  __device__ Element(int64_t index, int height, int width, int channels) : channel(index % channels) {
    const int pixel = index / channels;
    image = pixel / width / height, row = pixel / width % height, column = pixel % width;
  }
};

template <class T>
__device__ double dot(const T* a, const T* b, int64_t b_step, int count) {
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += widen(a[i]) * widen(b[i * b_step]);
  return sum;
}

template <class T>
__global__ void direct_output(Convolution conv, const T* x, const T* w, T* y) {
  const Slide &down = conv.windows.down, &across = conv.windows.across;
  if (thread_number() >= conv.windows.count() * conv.filters) return;
  const Element at(thread_number(), down.count, across.count, conv.filters);
  const int channels = conv.group_channels();
  x += at.channel / conv.group_filters() * channels, w += at.channel * conv.depth();
  double sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < conv.windows.taps(); ++tap, w += channels) {
    const int row = down.position(at.row, tap / across.taps), column = across.position(at.column, tap % across.taps);
    if (down.holds(row) && across.holds(column)) sum += dot(x + conv.offset(at.image, row, column), w, 1, channels);
  }
  y[thread_number()] = narrow<T>(sum);
}

template <class T>
__global__ void direct_image(Convolution conv, const T* dy, const T* w, T* d_x) {
  const Slide &down = conv.windows.down, &across = conv.windows.across;
  if (thread_number() >= conv.windows.pixels() * conv.channels) return;
  const Element at(thread_number(), down.size, across.size, conv.channels);
  const int channels = conv.group_channels(), filters = conv.group_filters(), first = at.channel / channels * filters;
  dy += first, w += first * conv.depth() + at.channel % channels;
  double sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < conv.windows.taps(); ++tap, w += channels) {
    const int top = down.window_at(at.row, tap / across.taps), left = across.window_at(at.column, tap % across.taps);
    if (top >= 0 && left >= 0)
      sum += dot(dy + conv.windows.window(at.image, top, left) * conv.filters, w, conv.depth(), filters);
  }
  d_x[thread_number()] = narrow<T>(sum);
}

// A block takes one weight.
template <class T>
__global__ void direct_filter(Convolution conv, const T* dy, const T* x, T* d_w) {
  const Slide &down = conv.windows.down, &across = conv.windows.across;
  const auto [filter, r, s, channel] = Element(blockIdx.x, down.taps, across.taps, conv.group_channels());
  x += filter / conv.group_filters() * conv.group_channels() + channel;
  double sum = 0;
#pragma unroll 1
  for (int64_t window = threadIdx.x; window < conv.windows.count(); window += kLayoutThreads) {
    const Element at(window, down.count, across.count, 1);
    const int row = down.position(at.row, r), column = across.position(at.column, s);
    if (!down.holds(row) || !across.holds(column)) continue;
    sum += widen(dy[window * conv.filters + filter]) * widen(x[conv.offset(at.image, row, column)]);
  }
  sum = group_sum(sum, ceil_log2(kLayoutThreads));
  if (threadIdx.x == 0) d_w[blockIdx.x] = narrow<T>(sum);
}

}  // namespace ort_ops::cuda
