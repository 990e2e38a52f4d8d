// Plain, slow convolutions for what cuDNN has no engine for. All tensors are channels-last, the filter too.
#pragma once

#include "ops/conv2d/layouts.cuh"
#include "primitives/cuda/fold.cuh"

namespace ort_ops::cuda {

struct Element {
  int image, row, column, channel;

  __device__ Element(int64_t index, int height, int width, int channels) : channel(index % channels) {
    const int pixel = index / channels;
    image = pixel / width / height, row = pixel / width % height, column = pixel % width;
  }
};

// A pointer to any float type, so that each kernel is compiled once.
struct Floats {
  char* data;
  ElementType type;
  int size;

  template <class T>
  Floats(const T* data) : data(reinterpret_cast<char*>(const_cast<T*>(data))), type(kElementType<T>), size(sizeof(T)) {}

  __device__ void operator+=(int64_t count) { data += count * size; }

  __device__ double operator[](int64_t i) const {
    if (type == ElementType::kFloat16) return widen(as<Float16>()[i]);
    if (type == ElementType::kBFloat16) return widen(as<BFloat16>()[i]);
    return type == ElementType::kFloat32 ? as<float>()[i] : as<double>()[i];
  }

  __device__ void set(int64_t i, double value) const {
    if (type == ElementType::kFloat16) as<Float16>()[i] = narrow<Float16>(value);
    if (type == ElementType::kBFloat16) as<BFloat16>()[i] = narrow<BFloat16>(value);
    if (type == ElementType::kFloat32) as<float>()[i] = value;
    if (type == ElementType::kFloat64) as<double>()[i] = value;
  }

 private:
  template <class T>
  __device__ T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

__device__ inline double dot(Floats a, int64_t first, Floats b, int64_t b_step, int count) {
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += a[first + i] * b[i * b_step];
  return sum;
}

static __global__ void direct_output(Convolution conv, Floats x, Floats w, Floats y) {
  const Slide &down = conv.windows.down, &across = conv.windows.across;
  if (thread_number() >= conv.windows.count() * conv.filters) return;
  const Element at(thread_number(), down.count, across.count, conv.filters);
  const int channels = conv.group_channels();
  x += at.channel / conv.group_filters() * channels, w += at.channel * conv.depth();
  double sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < conv.windows.taps(); ++tap, w += channels) {
    const int row = down.position(at.row, tap / across.taps), column = across.position(at.column, tap % across.taps);
    if (down.holds(row) && across.holds(column)) sum += dot(x, conv.offset(at.image, row, column), w, 1, channels);
  }
  y.set(thread_number(), sum);
}

static __global__ void direct_image(Convolution conv, Floats dy, Floats w, Floats d_x) {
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
      sum += dot(dy, conv.windows.window(at.image, top, left) * conv.filters, w, conv.depth(), filters);
  }
  d_x.set(thread_number(), sum);
}

// A block takes one weight.
static __global__ void direct_filter(Convolution conv, Floats dy, Floats x, Floats d_w) {
  const Slide &down = conv.windows.down, &across = conv.windows.across;
  const auto [filter, r, s, channel] = Element(blockIdx.x, down.taps, across.taps, conv.group_channels());
  x += filter / conv.group_filters() * conv.group_channels() + channel;
  double sum = 0;
#pragma unroll 1
  for (int64_t window = threadIdx.x; window < conv.windows.count(); window += kLayoutThreads) {
    const Element at(window, down.count, across.count, 1);
    const int row = down.position(at.row, r), column = across.position(at.column, s);
    if (!down.holds(row) || !across.holds(column)) continue;
    sum += dy[window * conv.filters + filter] * x[conv.offset(at.image, row, column)];
  }
  sum = group_sum(sum, ceil_log2(kLayoutThreads));
  if (threadIdx.x == 0) d_w.set(blockIdx.x, sum);
}

}  // namespace ort_ops::cuda
