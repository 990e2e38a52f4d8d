// How the kernels of thin.cuh share out the work, and bring the image into shared memory.
#pragma once

#include "ops/conv2d/operator.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/mma.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops::cuda::thin {

// A block works on 64 filters and on squares of 16 x 16 outputs. A step multiplies [16, 8] by [8, 8].
constexpr int kFilters = 64, kSide = 16, kStep = 8, kWarps = 4, kBlockThreads = kWarps * kWarpSize, kResident = 3;
constexpr int kMostChannels = 3, kMostDepth = 160, kMostStride = 2, kMostTaps = 7;
constexpr int kLongest = (kSide - 1) * kMostStride + kMostTaps;  // side of a tile
constexpr int kPitch = 53;  // of the tile's rows, so that the end of one row of taps and the next share no bank

using mma::Tf32Core;
using mma::Words;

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
  Divisor<int> down, across, chunks;  // how many there are of each
  int height, width;                  // of the tile under a square
  int squares, depth, steps, parts;

  explicit Tiling(const Convolution& conv)
      : conv(conv),
        down(ceil_div(conv.windows.down.count, kSide)),
        across(ceil_div(conv.windows.across.count, kSide)),
        chunks(ceil_div(conv.filters, kFilters)),
        height((kSide - 1) * conv.windows.down.stride + conv.windows.down.taps),
        width((kSide - 1) * conv.windows.across.stride + conv.windows.across.taps),
        squares(conv.windows.images * down.value() * across.value()),
        depth(conv.depth()),
        steps(ceil_div(depth, kStep)),
        parts(lesser(squares, greater(Cuda::processors() * kResident / chunks.value(), 1))) {}

  ORT_OPS_HOST_DEVICE int tile_words() const { return conv.channels * height * kPitch; }
  int blocks() const { return parts * chunks.value(); }
  __device__ int part() const { return chunks.quotient(blockIdx.x); }
  __device__ int first_filter() const { return (blockIdx.x - part() * chunks.value()) * kFilters; }

  __device__ Square square(int index) const {
    const int left = across.split(index) * kSide, top = down.split(index) * kSide;
    return {index, top, left};
  }

  // Where in the tile a filter's kth weight looks, from the window's corner.
  __device__ int place(int k) const {
    const int columns = conv.windows.across.taps, rows = conv.windows.down.taps;
    return k < depth ? (k / columns / rows * height + k / columns % rows) * kPitch + k % columns : 0;
  }
};

// A thread's share of a tile, on its way to shared memory: every third entry of one column, in each channel.
template <class T>
struct Share {
  static constexpr int kBands = kBlockThreads / kLongest, kTurns = ceil_div(kLongest, kBands);
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  Bits bits[kMostChannels][kTurns];

  __device__ static int band() { return threadIdx.x / kLongest; }
  __device__ static int column() { return threadIdx.x % kLongest; }
  __device__ static int rows(const Tiling& tiling) {
    return band() < kBands && column() < tiling.width ? tiling.height - band() : 0;
  }

  // Zeros for a square past the last.
  __device__ static Share load(const Tiling& tiling, int square, const T* x) {
    const Convolution& conv = tiling.conv;
    const Square at = tiling.square(square);
    const int top = conv.windows.down.position(at.top, 0) + band(),
              left = conv.windows.across.position(at.left, 0) + column();
    const bool exists = conv.windows.across.holds(left) & (square < tiling.squares);
    const int end = exists ? greater(lesser(conv.windows.down.size, top + rows(tiling)), 0) : 0;
    Share share{};
#pragma unroll
    for (int c = 0; c < kMostChannels; ++c) {
      const unsigned limit = c < conv.channels ? end : 0;
      auto* from = reinterpret_cast<const Bits*>(x) + conv.offset(at.image, top, left) + c * conv.channel_step();
#pragma unroll
      for (int i = 0; i < kTurns; ++i, from += conv.offset(0, kBands, 0)) {
        if (unsigned(top + i * kBands) < limit) share.bits[c][i] = __ldg(from);
      }
    }
    return share;
  }

  // The whole block must call it.
  __device__ void store(const Tiling& tiling, uint32_t* tile) const {
    tile += band() * kPitch + column();
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kMostChannels; ++c, tile += tiling.height * kPitch) {
      const int count = c < tiling.conv.channels ? rows(tiling) : 0;
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (i * kBands < count) tile[i * kBands * kPitch] = as_tf32(bit_cast<T>(bits[c][i]));
      }
    }
    __syncthreads();
  }
};

}  // namespace ort_ops::cuda::thin
