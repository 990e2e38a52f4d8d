// How the kernels of thin.cuh share out the work, and bring the image into shared memory.
#pragma once

#include "attention/cores.cuh"
#include "common/cuda/device.cuh"
#include "common/cuda/fold.cuh"
#include "common/cuda/pack.cuh"
#include "conv2d/operator.h"

namespace ort_ops::cuda::thin {

// A block works on 64 filters and on squares of 16 x 16 outputs. A step multiplies [16, 8] by [8, 8].
constexpr int kFilters = 64, kSide = 16, kStep = 8, kWarps = 4, kBlockThreads = kWarps * kWarpSize, kResident = 3;
constexpr int kMostChannels = 4, kMostDepth = 160, kMostStride = 2, kMostTaps = 7;
constexpr int kLongest = (kSide - 1) * kMostStride + kMostTaps;  // side of a tile
constexpr int kPitch = 53;  // of the tile's rows, so that the end of one row of taps and the next share no bank

using attention::Tf32Core;
using attention::Words;

template <class T>
__device__ uint32_t as_tf32(T value) {
  const Words<1> word{__float_as_uint(widen(value))};
  return (sizeof(T) == 4 ? Tf32Core::prepare(word) : word).words[0];
}

struct Square {
  int image, top, left;
};

// The grid is `parts` by `chunks` blocks: the parts take turns at the squares, and each chunk has its own filters.
struct Tiling {
  Convolution conv;
  Divisor<int> down, across;  // how many squares
  int height, width;          // of the tile under one
  int squares, depth, steps, chunks, parts;

  explicit Tiling(const Convolution& conv)
      : conv(conv),
        down(ceil_div(conv.windows.down.count, kSide)),
        across(ceil_div(conv.windows.across.count, kSide)),
        height((kSide - 1) * conv.windows.down.stride + conv.windows.down.taps),
        width((kSide - 1) * conv.windows.across.stride + conv.windows.across.taps),
        squares(conv.windows.images * down.value() * across.value()),
        depth(conv.depth()),
        steps(ceil_div(depth, kStep)),
        chunks(ceil_div(conv.filters, kFilters)),
        parts(lesser(squares, greater(Cuda::processors() * kResident / chunks, 1))) {}

  ORT_OPS_HOST_DEVICE int tile_words() const { return conv.channels * height * kPitch; }
  __device__ int part() const { return blockIdx.x / chunks; }
  __device__ int first_filter() const { return blockIdx.x % chunks * kFilters; }

  __device__ Square square(int index) const {
    const int left = across.split(index) * kSide, top = down.split(index) * kSide;
    return {index, top, left};
  }

  // Where in the tile a filter's kth weight looks, from the window's corner.
  __device__ int place(int k) const {
    const int columns = conv.windows.across.taps, rows = conv.windows.down.taps;
    return k < depth ? (k / columns / rows * height + k / columns % rows) * kPitch + k % columns : 0;
  }

  // The whole block must call it. A thread keeps to one column.
  template <class T>
  __device__ void load(const Square& at, const T* x, uint32_t* tile) const {
    constexpr int kBands = kBlockThreads / kLongest, kTurns = ceil_div(kLongest, kBands);
    const int band = threadIdx.x / kLongest, own = threadIdx.x % kLongest;
    const int top = conv.windows.down.position(at.top, 0) + band,
              column = conv.windows.across.position(at.left, 0) + own;
    const int rows = band < kBands && own < width ? height - band : 0;
    const unsigned limit =
        conv.windows.across.holds(column) ? greater(lesser(conv.windows.down.size, top + rows), 0) : 0;
    const int64_t row_step = conv.offset(0, kBands, 0);
    x += conv.offset(at.image, top, column), tile += band * kPitch + own;
    __syncthreads();
#pragma unroll 1
    for (int c = 0; c < conv.channels; ++c, x += conv.channel_step(), tile += height * kPitch) {
      std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t> bits[kTurns] = {};
      auto* from = reinterpret_cast<const std::remove_extent_t<decltype(bits)>*>(x);
#pragma unroll
      for (int i = 0; i < kTurns; ++i, from += row_step) {
        if (unsigned(top + i * kBands) < limit) bits[i] = __ldg(from);
      }
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (i * kBands < rows) tile[i * kBands * kPitch] = as_tf32(bit_cast<T>(bits[i]));
      }
    }
    __syncthreads();
  }

  // Sends for the rows of a later square's tile, so that they are in the cache by then.
  template <class T>
  __device__ void prefetch(int index, const T* x) const {
    const Square at = square(index);
    const int channel = threadIdx.x / kLongest, row = conv.windows.down.position(at.top, 0) + threadIdx.x % kLongest;
    if (index >= squares || channel >= conv.channels || !conv.windows.down.holds(row)) return;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int column = lesser(greater(conv.windows.across.position(at.left, 0) + i * (width - 1) / 2, 0),
                                conv.windows.across.size - 1);
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(x + conv.offset(at.image, row, column) + channel * conv.channel_step()));
    }
  }
};

}  // namespace ort_ops::cuda::thin
