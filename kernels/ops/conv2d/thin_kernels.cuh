// The kernels of thin.cuh. Lane 4 g + t of a warp holds fragments as primitives/cuda/mma.cuh says.
#pragma once

#include "ops/conv2d/thin_tiling.cuh"

namespace ort_ops::cuda::thin {

// The forward pass's right factors in shared memory, as [steps, kColumns / 2, lanes] of two fragments.
template <class T>
struct Weights {
  static constexpr int kColumns = kFilters / kStep, kPack = kPackSize<T>;
  uint4* quads;

  // The filters are so ordered that a lane's sums form packs.
  __device__ static int filter_of(int t, int sum) { return (sum / kPack * 4 + t) * kPack + sum % kPack; }

  // Warp t brings the filters that the lanes with that t will sum.
  __device__ void load(const Tiling& tiling, const float* w) const {
    const int t = threadIdx.x / kWarpSize, first = tiling.first_filter();
    for (int k = threadIdx.x % kWarpSize; k < tiling.steps * kStep; k += kWarpSize) {
      float values[2 * kColumns];
#pragma unroll
      for (int i = 0; i < 2 * kColumns; ++i) {
        const int filter = lesser(first + filter_of(t, i), tiling.conv.filters - 1);
        values[i] = __ldg(w + filter * tiling.depth + lesser(k, tiling.depth - 1));
      }
#pragma unroll
      for (int i = 0; i < 2 * kColumns; ++i) {
        uint32_t* words = &at(k / kStep, i / 2, (2 * t + i % 2) * 4 + k % 4).x;
        words[i / 2 % 2 * 2 + k / 4 % 2] = as_tf32(narrow<T>(k < tiling.depth ? values[i] : 0));
      }
    }
  }

  __device__ uint4& at(int step, int column, int lane) const {
    return quads[(step * kColumns + column) / 2 * kWarpSize + lane];
  }
};

// The left factors are rows of the square, of which a warp takes kRows at a time.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    multiply_squares(Tiling tiling, const T* x, const float* w, T* y) {
  constexpr int kRows = 2, kColumns = Weights<T>::kColumns, kPack = kPackSize<T>;
  extern __shared__ uint4 shared[];
  const Weights<T> weights{shared};
  uint32_t* const places = reinterpret_cast<uint32_t*>(shared) + tiling.steps * kStep * kFilters;
  uint32_t* const tile = places + (tiling.steps + 1) * kStep;
  weights.load(tiling, w);
  for (int k = threadIdx.x; k < (tiling.steps + 1) * kStep; k += kBlockThreads) places[k] = tiling.place(k);

  const Windows& windows = tiling.conv.windows;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4, row_step = windows.down.stride * kPitch;
  const int filters = tiling.conv.filters, first_filter = tiling.first_filter() + Weights<T>::filter_of(t, 0);
  // The next tile waits in registers while this one is multiplied.
  auto next = Share<T>::load(tiling, tiling.part(), x);
  for (int index = tiling.part(); index < tiling.squares; index += tiling.parts) {
    const Square at = tiling.square(index);
    next.store(tiling, tile);
    next = Share<T>::load(tiling, index + tiling.parts, x);
#pragma unroll 1
    for (int row = threadIdx.x / kWarpSize * kRows; row < kSide; row += kWarps * kRows) {
      float sums[kRows][kColumns][4] = {};
      const uint32_t* corner = tile + row * row_step + g * windows.across.stride;
      const uint32_t *near = corner + places[t], *far = corner + places[t + 4];
#pragma unroll 1
      for (int step = 0; step < tiling.steps; ++step) {
        Words<4> seen[kRows];
#pragma unroll
        for (int i = 0; i < kRows * 4; ++i) {
          seen[i / 4].words[i % 4] = (i & 2 ? far : near)[i / 4 * row_step + i % 2 * 8 * windows.across.stride];
        }
        near = corner + places[(step + 1) * kStep + t], far = corner + places[(step + 1) * kStep + t + 4];
#pragma unroll
        for (int j = 0; j < kColumns; j += 2) {
          const uint4 two = weights.at(step, j, lane);
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            Tf32Core::multiply(sums[i][j], seen[i], {two.x, two.y});
            Tf32Core::multiply(sums[i][j + 1], seen[i], {two.z, two.w});
          }
        }
      }
      T* const first = y + windows.window(at.image, at.top + row, at.left + g) * filters + first_filter;
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) {
        const bool inside =
            (at.top + row + i / 2 < windows.down.count) & (at.left + g + i % 2 * 8 < windows.across.count);
        T* const pixel = first + windows.window(0, i / 2, i % 2 * 8) * filters;
#pragma unroll
        for (int sum = 0; sum < 2 * kColumns; sum += kPack) {
          float values[kPack];
#pragma unroll
          for (int j = 0; j < kPack; ++j) values[j] = sums[i / 2][(sum + j) / 2][i % 2 * 2 + j % 2];
          const int filter = Weights<T>::filter_of(0, sum);
          if (inside & (first_filter + filter < filters)) Pack<T>::rounded(values).store(pixel + filter);
        }
      }
    }
  }
}

// Four rows of a square of dY in shared memory. The gap after each pixel keeps a warp's reads in different banks.
template <class T>
struct Slab {
  static constexpr int kRows = 4, kPacks = kFilters / kPackSize<T>;
  uint4 packs[kRows][kSide][kPacks + 2];

  // Starts the copy, with zeros for what lies outside.
  __device__ void fetch(const Tiling& tiling, const Square& at, int first_row, const T* dy) {
    constexpr int kPixels = kBlockThreads / kPacks;
    const Windows& windows = tiling.conv.windows;
    const int pack = threadIdx.x % kPacks, pixel = threadIdx.x / kPacks,
              filter = tiling.first_filter() + pack * kPackSize<T>;
    const int rows = filter < tiling.conv.filters ? windows.down.count - at.top - first_row : 0;
    const T* first = dy + windows.window(at.image, at.top + first_row, at.left + pixel) * tiling.conv.filters + filter;
#pragma unroll
    for (int i = 0; i < kRows * kSide; i += kPixels) {
      const int row = i / kSide, column = i % kSide;
      const bool inside = row < rows && at.left + pixel + column < windows.across.count;
      const T* from = inside ? first + windows.window(0, row, column) * tiling.conv.filters : dy;
      mma::start_copy(&packs[row][pixel + column][pack], from, inside);
    }
  }

  __device__ Pack<T> read(int row, int pixel, int pack) const {
    const uint4 quad = packs[row][pixel][pack];
    return {quad.x, quad.y, quad.z, quad.w};
  }
};

// The filters are the left factors' rows, so ordered that a lane reads its eight as packs of dY. A warp takes every
// fourth group of eight weights, and sums over all the pixels.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    sum_over_squares(Tiling tiling, const T* dy, const T* x, float* partial) {
  constexpr int kRows = kFilters / 16, kColumns = kMostDepth / kStep / kWarps, kPack = kPackSize<T>;
  extern __shared__ uint4 shared[];
  Slab<T>* const slabs = reinterpret_cast<Slab<T>*>(shared);  // one fills while the other is read
  uint32_t* const tile = reinterpret_cast<uint32_t*>(slabs + 2);
  const int stride = tiling.conv.windows.across.stride, row_step = tiling.conv.windows.down.stride * kPitch;
  const int filters = tiling.conv.filters, warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4,
            t = threadIdx.x % 4;
  const auto filter_of = [&](int i) { return tiling.first_filter() + (i / kPack * 8 + g) * kPack + i % kPack; };
  int places[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j) places[j] = tiling.place((j * kWarps + warp) * kStep + g) + t * stride;

  float sums[kRows][kColumns][4] = {};
  const auto add_pixels = [&](const Slab<T>& slab, int row, int first, const uint32_t* seen) {
    Words<4> left[kRows];
    Words<2> right[kColumns];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int half = i / 8, own = i % 8;
      left[own / 2].words[half * 2 + own % 2] =
          as_tf32(slab.read(row, first + t + 4 * half, own / kPack * 8 + g).get(own % kPack));
    }
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i)
      right[i / 2].words[i % 2] = seen[places[i / 2] + (first + i % 2 * 4) * stride];
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      Tf32Core::multiply(sums[i % kRows][i / kRows], left[i % kRows], right[i / kRows]);
    }
  };

  slabs[0].fetch(tiling, tiling.square(tiling.part()), 0, dy);
  for (int index = tiling.part(); index < tiling.squares; index += tiling.parts) {
    Share<T>::load(tiling, index, x).store(tiling, tile);
#pragma unroll 1
    for (int top = 0, turn = 0; top < kSide; top += Slab<T>::kRows, turn ^= 1) {
      mma::finish_copies();
      const int next_top = (top + Slab<T>::kRows) % kSide, next = next_top ? index : index + tiling.parts;
      if (next < tiling.squares) slabs[turn ^ 1].fetch(tiling, tiling.square(next), next_top, dy);
#pragma unroll 2
      for (int row = 0; row < Slab<T>::kRows; ++row) {
        add_pixels(slabs[turn], row, 0, tile + (top + row) * row_step);
        add_pixels(slabs[turn], row, kStep, tile + (top + row) * row_step);
      }
    }
  }
  partial += int64_t{tiling.part()} * filters * tiling.depth;
#pragma unroll
  for (int i = 0; i < kRows * kColumns * 4; ++i) {
    const int row = i / 4 / kColumns, j = i / 4 % kColumns, filter = filter_of(2 * row + i / 2 % 2);
    const int k = (j * kWarps + warp) * kStep + 2 * t + i % 2;
    if (filter < filters && k < tiling.depth) partial[filter * tiling.depth + k] = sums[row][j][i % 4];
  }
}

}  // namespace ort_ops::cuda::thin
