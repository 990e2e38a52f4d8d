// Kernels in which a thread keeps to a few neighbouring channels, and walks through rows. Their parameters then stay
// in registers.
#pragma once

#include <initializer_list>

#include "primitives/channels.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops::cuda {

constexpr int kColumnThreads = 256, kMostColumns = 16;

// A thread's channels of one row: a pack, or a single value.
template <class T, int kSize>
struct Lanes {
  Pack<T> pack;

  __device__ static Lanes load(const T* data) { return {Pack<T>::load(data)}; }
  __device__ static void store(const Wide<T> (&values)[kSize], T* data) { Pack<T>::rounded(values).store(data); }
  __device__ Wide<T> operator[](int lane) const { return widen(pack.get(lane)); }
};

template <class T>
struct Lanes<T, 1> {
  T value;

  __device__ static Lanes load(const T* data) { return {*data}; }
  __device__ static void store(const Wide<T> (&values)[1], T* data) { *data = narrow<T>(values[0]); }
  __device__ Wide<T> operator[](int) const { return widen(value); }
};

// The grid is `parts` by `tiles` blocks. A block's threads form rows of 2^columns_log2, and the parts take turns, so
// that the whole grid moves through memory together.
template <int kSize>
struct Columns {
  int64_t rows, channels;
  int columns_log2, tiles, parts;

  // For one wave of blocks, or as many more as keep a thread's sums short.
  template <class Kernel>
  Columns(ChannelRows size, Kernel kernel) : rows(size.rows), channels(size.channels) {
    constexpr int kMostResident = 4, kFewestRows = 4, kMostRows = 128;
    if (channels > INT32_MAX) fail("There are too many channels for one CUDA launch.");
    columns_log2 = ceil_log2(lesser(channels / kSize, kMostColumns));
    tiles = ceil_div(channels, kSize << columns_log2);
    const int64_t turns = greater(ceil_div(rows, kColumnThreads >> columns_log2), 1);
    const int resident = lesser(Cuda::blocks_per_processor(kernel, kColumnThreads), kMostResident);
    const int wave = greater(Cuda::processors() * resident / tiles, 1);
    parts = lesser(ceil_div(turns, kFewestRows), wave * ceil_div(turns, int64_t{wave} * kMostRows));
  }

  int64_t blocks() const { return int64_t{parts} * tiles; }

  __device__ int part() const { return blockIdx.x / tiles; }
  __device__ int width() const { return kSize << columns_log2; }
  __device__ int column() const { return threadIdx.x & ((1 << columns_log2) - 1); }
  __device__ int64_t first_channel() const { return int64_t{blockIdx.x % tiles} * width(); }
  __device__ int64_t channel() const { return first_channel() + column() * kSize; }
  __device__ int64_t offset(int64_t row) const { return row * channels + channel(); }
  __device__ int64_t step() const { return int64_t{parts} * (kColumnThreads >> columns_log2); }
  __device__ int64_t first_row() const {
    return channel() < channels ? (int64_t{part()} * kColumnThreads + threadIdx.x) >> columns_log2 : rows;
  }

  // Calls `use(offset, load(offset))` for each of this thread's rows, with kAtOnce loads in flight. A pass that goes
  // backwards starts with what the cache still holds, and leaves there what the next pass starts with.
  template <int kAtOnce, bool kBackwards, class Load, class Use>
  __device__ __forceinline__ void walk(Load load, Use use) const {
    const int64_t stride = step(), jump = (kBackwards ? -stride : stride) * channels;
    int64_t row = first_row(), offset = (kBackwards ? rows - 1 - row : row) * channels + channel();
    for (; row < rows; row += kAtOnce * stride, offset += kAtOnce * jump) {
      decltype(load(offset)) loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = load(row + i * stride < rows ? offset + i * jump : offset);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (row + i * stride < rows) use(offset + i * jump, loaded[i]);
      }
    }
  }

  // Gives each thread `describe(channel)` for its channels, worked out once in the block, which must all call it.
  template <class Channel, class Describe>
  __device__ __forceinline__ void fetch(Channel (&mine)[kSize], Describe describe) const {
    __shared__ Channel all[kSize][kMostColumns];
    if (threadIdx.x < width()) {
      all[threadIdx.x % kSize][threadIdx.x / kSize] = describe(lesser(first_channel() + threadIdx.x, channels - 1));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSize; ++i) mine[i] = all[i][column()];
  }

  // Merges the block's records of each channel into `partial` [channels, parts]. The whole block must call it.
  template <class Record>
  __device__ __forceinline__ void fold(const Record (&mine)[kSize], Record* partial) const {
    __shared__ Record all[kSize][kColumnThreads + 1];
#pragma unroll
    for (int i = 0; i < kSize; ++i) all[i][threadIdx.x] = mine[i];
    Record* const lane = all[threadIdx.x % kSize];
    const int columns = 1 << columns_log2, place = threadIdx.x / kSize;
    int left = kColumnThreads / kSize;
    __syncthreads();
    Record merged = lane[place];
#pragma unroll
    for (int i = 1; i < kSize; ++i) merged.merge(lane[place + i * left]);
    for (; left > columns; left /= 2) {
      if (place >= left / 2 && place < left) lane[place] = merged;
      __syncthreads();
      if (place < left / 2) merged.merge(lane[place + left / 2]);
    }
    const int64_t own = first_channel() + threadIdx.x;
    if (place < columns && own < channels) partial[own * parts + part()] = merged;
  }
};

// Calls `body(lanes)` with the most channels that a thread can move at once, as an integral constant.
template <class T, class Body>
void with_lanes(int64_t channels, std::initializer_list<const void*> tensors, Body body) {
  if constexpr (sizeof(T) < sizeof(double)) {
    bool in_packs = channels % kPackSize<T> == 0;
    for (const void* tensor : tensors) in_packs &= is_aligned(tensor);
    if (in_packs) return body(std::integral_constant<int, kPackSize<T>>());
  }
  body(std::integral_constant<int, 1>());
}

template <class A>
struct Affine {
  A mean, gain, bias;

  __device__ static Affine of(const Normaliser<A>& norm, int64_t c) {
    return {norm.mean(c), norm.gain(c), norm.bias(c)};
  }
  __device__ A operator()(A x) const { return normalised(x, mean, gain, bias); }
};

}  // namespace ort_ops::cuda
