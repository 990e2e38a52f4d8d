// Sums across the threads of a block, in a fixed order.
#pragma once

#include "primitives/cuda/divisor.cuh"

namespace ort_ops::cuda {

constexpr int kWarpSize = 32, kWarpSizeLog2 = 5;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

// A position in shared memory, with a gap after every 32 so that strided access has few bank conflicts.
ORT_OPS_HOST_DEVICE constexpr int padded(int index) { return index + (index >> kWarpSizeLog2); }

// The sum over each group of 2^lanes_log2 neighbouring threads, in its first thread. The whole block must call it.
template <class A>
__device__ __forceinline__ A group_sum(A value, int lanes_log2) {
  if (lanes_log2 == 0) return value;
#pragma unroll
  for (int step = 0; step < kWarpSizeLog2; ++step) {
    if (step < lanes_log2) value += __shfl_xor_sync(kAllLanes, value, 1 << step);
  }
  if (lanes_log2 <= kWarpSizeLog2) return value;
  __shared__ A warp_sums[kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) warp_sums[warp] = value;
  __syncthreads();
  if ((threadIdx.x & ((1 << lanes_log2) - 1)) == 0) {
#pragma unroll 1
    for (int other = 1; other < 1 << (lanes_log2 - kWarpSizeLog2); ++other) value += warp_sums[warp + other];
  }
  return value;
}

// With the block's threads seen as rows of 2^columns_log2, the sum of each column, in the first row. The whole block
// must call it.
template <int kBlockSize, class A>
__device__ __forceinline__ A column_sum(A value, int columns_log2) {
  __shared__ A values[kBlockSize];
  const int columns = 1 << columns_log2;
  if (columns == kBlockSize) return value;
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  const int pitch = greater(columns, kWarpSize);
  if (threadIdx.x >= pitch) return value;
#pragma unroll 4
  for (int row = 1; row < kBlockSize >> greater(columns_log2, kWarpSizeLog2); ++row) {
    value += values[row * pitch + threadIdx.x];
  }
#pragma unroll 1
  for (int distance = kWarpSize / 2; distance >= columns; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

constexpr int kLoadsAtOnce = 8;

// The sum of values[i * pitch] for i = first, first + step, ... below `count`.
template <class A>
__device__ __forceinline__ A strided_sum(const A* values, int64_t pitch, int first, int step, int64_t count) {
  A total = 0;
  values += first * pitch;
#pragma unroll 1
  for (count -= first; count > 0; count -= kLoadsAtOnce * step) {
    const int left = lesser(count, kLoadsAtOnce * step);
    A loaded[kLoadsAtOnce] = {}, subtotal = 0;
#pragma unroll
    for (int k = 0; k < kLoadsAtOnce; ++k, values += step * pitch) {
      if (k * step < left) loaded[k] = __ldg(values);
    }
#pragma unroll
    for (int k = 0; k < kLoadsAtOnce; ++k) subtotal += loaded[k];
    total += subtotal;
  }
  return total;
}

// Sums a tile [slabs, rows, channels, post] in shared memory to [slabs, channels].
struct Fold {
  Fold() = default;

  // A block may have fewer slabs or channels, or a shorter `post`, than these.
  Fold(int threads, int slabs, int rows, int channels, int post, int slab_pitch)
      : channels(channels), rows(rows), slab_pitch(slab_pitch) {
    const int spare_log2 = floor_log2(greater(1, threads / (slabs * channels)));
    post_lanes_log2 = lesser(spare_log2, ceil_log2(post));
    lanes_log2 = lesser(spare_log2, post_lanes_log2 + ceil_log2(rows));
  }

  // Calls `store(slab, channel, sum)` for the first `outputs` sums. The whole block must call it.
  template <class A, class Store>
  __device__ __forceinline__ void operator()(const A* tile, int outputs, int row_pitch, int post, Store store) const {
    if (lanes_log2 == 0) return by_single_threads(tile, outputs, row_pitch, post, store);
    const int lane = threadIdx.x & ((1 << lanes_log2) - 1), post_lanes = 1 << post_lanes_log2;
    const int output = threadIdx.x >> lanes_log2;
    int slab = output;
    const int channel = channels.split(slab), start = slab * slab_pitch + channel * post;
    A total = 0;
#pragma unroll 1
    for (int i = lane & (post_lanes - 1); i < post && output < outputs; i += post_lanes) {
#pragma unroll 1
      for (int row = lane >> post_lanes_log2; row < rows; row += 1 << (lanes_log2 - post_lanes_log2)) {
        total += tile[padded(start + row * row_pitch + i)];
      }
    }
    total = group_sum(total, lanes_log2);
    if (lane == 0 && output < outputs) store(slab, channel, total);
  }

  Divisor<int> channels;
  int rows, slab_pitch;
  int lanes_log2, post_lanes_log2;  // threads for each sum, and how many of them lie along `post`

 private:
  // With many short sums, the instructions around the additions are what counts.
  template <class A, class Store>
  __device__ __forceinline__ void by_single_threads(const A* tile, int outputs, int row_pitch, int post,
                                                    Store store) const {
    const bool along_rows = rows > post;
    const int inner_pitch = along_rows ? row_pitch : 1, inner_size = along_rows ? rows * row_pitch : post;
    const int outer_pitch = along_rows ? 1 : row_pitch, outer_size = along_rows ? post : rows * row_pitch;
#pragma unroll 1
    for (int output = threadIdx.x; output < outputs; output += blockDim.x) {
      int slab = output;
      const int channel = channels.split(slab), start = slab * slab_pitch + channel * post;
      A total = 0;
      int line = start;
#pragma unroll 1
      do {
        int place = line;
#pragma unroll 1
        do {
          total += tile[padded(place)];
        } while ((place += inner_pitch) < line + inner_size);
      } while ((line += outer_pitch) < start + outer_size);
      store(slab, channel, total);
    }
  }
};

}  // namespace ort_ops::cuda
