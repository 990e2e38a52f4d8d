// Kernels that carry images and weights to and from the form that `Folding` describes.
#pragma once

#include "ops/conv2d/folding.cuh"
#include "primitives/cuda/divisor.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops::cuda {

constexpr int kLayoutThreads = 256;

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * kLayoutThreads + threadIdx.x; }

// Sizes of nested axes, from the innermost out.
struct Axes {
  Divisor<int> first, second;
};

// A thread fills one pack of a folded pixel. T matters only for its size.
template <class T>
__global__ void fold_image(Folding folding, Divisor<int64_t> packs, Axes image, Axes block, const T* x, T* folded) {
  constexpr int kSize = kPackSize<T>;
  const Convolution& conv = folding.original;
  const Slide &down = conv.windows.down, &across = conv.windows.across;
  int64_t pixel = thread_number();
  const int first = packs.split(pixel) * kSize, channels = folding.folded.channels;
  if (pixel >= folding.folded.windows.pixels()) return;
  int n = pixel;
  const int left = image.first.split(n) * folding.across - across.before;
  const int top = image.second.split(n) * folding.down - down.before;
  int r = first, channel = block.first.split(r), s = block.second.split(r);
  const T* corner = x + conv.offset(n, top, left);
  const int64_t row_step = conv.offset(0, 1, 0), column_step = conv.offset(0, 0, 1), channel_step = conv.channel_step();
  Pack<T> pack{};
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const bool inside = r < folding.down && down.holds(top + r) && across.holds(left + s);
    pack.set(i, inside ? corner[r * row_step + s * column_step + channel * channel_step] : T{});
    if (++channel == conv.channels) channel = 0, ++s;
    if (s == folding.across) s = 0, ++r;
  }
  T* to = folded + pixel * channels + first;
  channels % kSize == 0 && is_aligned(folded) ? pack.store(to) : pack.store_some(to, channels - first);
}

// The reverse, for a gradient. A thread takes one element of the original, in channels-last order.
template <class T>
__global__ void unfold_image(Folding folding, Divisor<int64_t> channels, Axes image, const T* folded, T* x) {
  const Convolution& conv = folding.original;
  const Windows& target = folding.folded.windows;
  int64_t pixel = thread_number();
  const int channel = channels.split(pixel);
  if (pixel >= conv.windows.pixels()) return;
  int n = pixel;
  const int column = image.first.split(n), row = image.second.split(n);
  const int r = row + conv.windows.down.before, s = column + conv.windows.across.before;
  const int top = r / folding.down, left = s / folding.across;
  const int lane = (r % folding.down * folding.across + s % folding.across) * conv.channels + channel;
  const bool is_seen = top < target.down.size && left < target.across.size;
  x[conv.offset(n, row, column) + channel * conv.channel_step()] =
      is_seen ? folded[folding.folded.offset(n, top, left) + lane] : T{};
}

// A thread takes all the taps of one folded channel of one filter: it reads neighbours, and a warp writes them.
template <class T>
__global__ void pack_weights(Folding folding, const Wide<T>* __restrict__ w, T* __restrict__ packed) {
  const Convolution &conv = folding.original, &folded = folding.folded;
  const int lanes = folded.group_channels(), channels = conv.group_channels();
  if (thread_number() >= int64_t{conv.filters} * lanes) return;
  const unsigned number = thread_number(), filter = number / lanes, lane = number % lanes, block = lane / channels;
  const int height = conv.windows.down.taps, width = conv.windows.across.taps;
  w += (int64_t{filter} * channels + lane % channels) * height * width;
  packed += filter * folded.depth() + lane;
  const int first_s = block % folding.across, last_s = folded.windows.across.taps * folding.across;
  int r = block / folding.across, s = first_s;
  const bool is_padding = r >= folding.down;
#pragma unroll 9
  for (int tap = 0; tap < folded.windows.taps(); ++tap) {
    packed[int64_t{tap} * lanes] = narrow<T>(!is_padding && r < height && s < width ? w[r * width + s] : 0);
    if ((s += folding.across) >= last_s) s = first_s, r += folding.down;
  }
}

constexpr int kUnpackedAtOnce = 8;

// The reverse, for a gradient. A warp writes neighbours, and its block reads them.
template <class T>
__global__ void unpack_weights(Folding folding, Axes filter, const T* packed, Wide<T>* w) {
  const unsigned first = blockIdx.x * kUnpackedAtOnce * kLayoutThreads + threadIdx.x;
  const unsigned count = folding.original.filters * folding.original.depth(), lanes = folding.folded.group_channels();
  T values[kUnpackedAtOnce];
#pragma unroll
  for (int i = 0; i < kUnpackedAtOnce; ++i) {
    int rest = lesser(first + i * kLayoutThreads, count - 1);
    const int tap = filter.first.split(rest), channel = filter.second.split(rest);
    const int64_t place =
        folding.down * folding.across > 1 ? folding.weight_place(channel, tap) : int64_t{tap} * lanes + channel;
    values[i] = packed[rest * folding.folded.depth() + place];
  }
#pragma unroll
  for (int i = 0; i < kUnpackedAtOnce; ++i) {
    if (first + i * kLayoutThreads < count) w[first + i * kLayoutThreads] = widen(values[i]);
  }
}

}  // namespace ort_ops::cuda
