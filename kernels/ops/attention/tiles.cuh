// Tiles of one head in shared memory, and a warp's products with them.
#pragma once

#include "ops/attention/tiling.cuh"

namespace ort_ops::attention {

// `Heads::at` in 32 bits, which the launch has checked are enough.
template <class T>
__device__ __forceinline__ T* locate(const Heads<T>& tensor, Owner owner, int row, int column) {
  const unsigned length = tensor.length, stride = tensor.stride, size = tensor.size;
  return tensor.data + (uint64_t{owner.batch * length + row} * stride + (owner.head * size + column));
}

// Starts to copy `kCount` rows of a head to a tile, from `first` on. What the head lacks becomes zeros.
template <class L, int kCount>
__device__ __forceinline__ void start_tile(char* tile, const Heads<const typename L::T>& from, Owner owner, int first) {
  constexpr int kAtOnce = L::kThreads / L::kChunks;
  const int chunk = threadIdx.x % L::kChunks, row = threadIdx.x / L::kChunks;
  const int rows_left = chunk * L::kPerChunk < static_cast<int>(from.size) ? static_cast<int>(from.length) - first : 0;
  const char* source = reinterpret_cast<const char*>(locate(from, owner, first + row, chunk * L::kPerChunk));
  const unsigned pitch = from.stride * sizeof(typename L::T);
  if (kAtOnce > kCount && row >= kCount) return;
#pragma unroll
  for (int below = 0; below < kCount; below += kAtOnce) {
    start_copy(tile + (row + below) * L::kPitch + 16 * chunk, source + uint64_t{pitch} * static_cast<unsigned>(below),
               row + below < rows_left);
  }
}

// The warp's rows of a tile that the block owns.
template <class L>
class OwnRows {
 public:
  // The tile must have arrived.
  __device__ __forceinline__ explicit OwnRows(const char* tile) : address_(address_in(tile)) {
    if constexpr (L::kHeld) {
#pragma unroll
      for (int i = 0; i < L::kStrips * kDepth; ++i) held_[i] = Core::prepare(load(address_, i / kDepth, i % kDepth));
    }
  }

  // The dot product of each row with each row of a step's tile.
  __device__ __forceinline__ Scores<L> dot(const char* tile) const {
    const int lane = lane_index();
    const uint32_t others = shared_address(tile) + (lane / 16 * 8 + lane % 8) * L::kPitch + lane / 8 % 2 * 16;
    Scores<L> scores;
#pragma unroll kUnrolled
    for (int depth = 0; depth < kDepth; ++depth) {
      Left left[L::kStrips];
#pragma unroll
      for (int strip = 0; strip < L::kStrips; ++strip) left[strip] = operand(strip, depth);
#pragma unroll
      for (int n = 0; n < L::kStep / 8; n += 2) {
        const Words<4> both = load_matrices(others + 8 * n * L::kPitch + 32 * depth);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto right = Core::prepare(Words<2>{both.words[2 * i], both.words[2 * i + 1]});
#pragma unroll
          for (int strip = 0; strip < L::kStrips; ++strip) {
            Core::multiply(scores.values[strip][n + i], left[strip], right);
          }
        }
      }
    }
    return scores;
  }

  // The dot product of one of the lane's rows with the same row of another tile: the diagonal of their product.
  __device__ __forceinline__ float dot_with_twin(const char* tile, int own) const {
    float products[4] = {};
#pragma unroll kUnrolled
    for (int depth = 0; depth < kDepth; ++depth) {
      const Words<4> twins = load(address_in(tile), own / 2, depth);
      const Words<2> right{twins.words[own % 2], twins.words[own % 2 + 2]};
      Core::multiply(products, operand(own / 2, depth), Core::prepare(right));
    }
    const int row = lane_index() / 4;
    return __shfl_sync(kAllLanes, row % 2 ? products[own % 2 * 2 + 1] : products[own % 2 * 2], 4 * row + row / 2);
  }

 private:
  using Core = typename L::Core;
  using Left = typename Core::template Operand<4>;
  static constexpr int kDepth = L::kChunks / 2;
  static constexpr int kUnrolled = !L::kHeld && (Core::kExact || L::kSize > 64) ? 2 : kDepth;  // compiles sooner

  static __device__ __forceinline__ uint32_t address_in(const char* tile) {
    return shared_address(tile) + (warp_index() * L::kWarpRows + lane_index() % 16) * L::kPitch +
           lane_index() / 16 * 16;
  }

  __device__ __forceinline__ Words<4> load(uint32_t address, int strip, int depth) const {
    return load_matrices(address + 16 * strip * L::kPitch + 32 * depth);
  }

  __device__ __forceinline__ Left operand(int strip, int depth) const {
    return L::kHeld ? held_[L::kHeld * (strip * kDepth + depth)] : Core::prepare(load(address_, strip, depth));
  }

  uint32_t address_;
  Left held_[L::kHeld ? L::kStrips * kDepth : 1];
};

template <class L>
__device__ __forceinline__ void add_weighted_halves(Sums<L>& sums, const Scores<L>& weights, const char* tile) {
  using Core = typename L::Core;
  const uint32_t rows = shared_address(tile) + lane_index() % 16 * L::kPitch + lane_index() / 16 * 16;
#pragma unroll
  for (int depth = 0; depth < L::kStep / 16; ++depth) {
    Words<4> left[L::kStrips];
#pragma unroll
    for (int i = 0; i < 4 * L::kStrips; ++i) {
      const float* pair = weights.values[i / 4][2 * depth + i % 4 / 2] + i % 2 * 2;
      left[i / 4].words[i % 4] = Core::pack(pair[0], pair[1]);
    }
#pragma unroll
    for (int n = 0; n < L::kSize / 8; n += 2) {
      const Words<4> both = load_matrices<true>(rows + 16 * depth * L::kPitch + 16 * n);
#pragma unroll
      for (int i = 0; i < 2 * L::kStrips; ++i) {
        const Words<2> right{both.words[i % 2 * 2], both.words[i % 2 * 2 + 1]};
        Core::multiply(sums.values[i / 2][n + i % 2], left[i / 2], right);
      }
    }
  }
}

// Floats cannot be transposed as they load. Instead the terms of each sum, and the columns within each 32, are taken in
// the order in which the lanes have them: slot 8 c + 2 j + i of lane 4 g + t is column 32 c + 8 t + 4 i + j.
template <class L>
__device__ __forceinline__ void add_weighted_floats(Sums<L>& sums, const Scores<L>& weights, const char* tile) {
  using Core = typename L::Core;
  const char* rows = tile + lane_index() % 4 * 2 * L::kPitch + lane_index() / 4 * 16;
#pragma unroll
  for (int c = 0; c < L::kSize / 32; ++c) {
    Fragments<L::kStrips, 32> part;  // the cores round towards zero, which a long sum would show
#pragma unroll
    for (int depth = 0; depth < L::kStep / 8; ++depth) {
      const char* at = rows + 8 * depth * L::kPitch + 128 * c;
      const auto even = bit_cast<Words<4>>(*reinterpret_cast<const uint4*>(at));
      const auto odd = bit_cast<Words<4>>(*reinterpret_cast<const uint4*>(at + L::kPitch));
#pragma unroll
      for (int strip = 0; strip < L::kStrips; ++strip) {
        const float* w = weights.values[strip][depth];
        const auto left = Core::prepare(bit_cast<Words<4>>(float4{w[0], w[2], w[1], w[3]}));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          Core::multiply(Core::kExact ? part.values[strip][j] : sums.values[strip][4 * c + j], left,
                         Core::prepare(Words<2>{even.words[j], odd.words[j]}));
        }
      }
    }
    if constexpr (Core::kExact)
      part.for_each([&](float value, int own, int slot) { sums.at(own, 8 * c + slot) += value; });
  }
}

// Adds to each row the sum of the rows of a step's tile, weighted.
template <class L>
__device__ __forceinline__ void add_weighted(Sums<L>& sums, const Scores<L>& weights, const char* tile) {
  if constexpr (sizeof(typename L::T) == 2) {
    add_weighted_halves<L>(sums, weights, tile);
  } else {
    add_weighted_floats<L>(sums, weights, tile);
  }
}

// Writes the warp's rows, the first being `first`. They pass through its rows of `tile`, to leave in whole sectors.
template <class L>
__device__ __forceinline__ void write_rows(Sums<L>& sums, char* tile, const Heads<typename L::T>& to, Owner owner,
                                           int first) {
  const int lane = lane_index();
  tile += warp_index() * L::kWarpRows * L::kPitch;
  __syncwarp();
  sums.for_each([&](float value, int own, int slot) {
    char* row = tile + row_of(own) * L::kPitch;
    if constexpr (sizeof(typename L::T) == 2) {
      if (slot % 2) return;
      *reinterpret_cast<uint32_t*>(row + 2 * column_of(slot)) = L::Core::pack(value, sums.at(own, slot | 1));
    } else if (slot % 8 < 2) {
      *reinterpret_cast<float4*>(row + 128 * (slot / 8) + 32 * (lane % 4) + 16 * (slot % 2)) = {
          value, sums.at(own, slot | 2), sums.at(own, slot | 4), sums.at(own, slot | 6)};
    }
  });
  __syncwarp();
  const int chunk = lane % L::kChunks;
  const int rows_left = chunk * L::kPerChunk < static_cast<int>(to.size) ? static_cast<int>(to.length) - first : 0;
  const int row = lane / L::kChunks;
  char* target = reinterpret_cast<char*>(locate(to, owner, first + row, chunk * L::kPerChunk));
  const unsigned pitch = to.stride * sizeof(typename L::T);
#pragma unroll
  for (int below = 0; below < L::kWarpRows; below += 32 / L::kChunks) {
    const uint4 values = *reinterpret_cast<const uint4*>(tile + (row + below) * L::kPitch + 16 * chunk);
    if (row + below < rows_left)
      *reinterpret_cast<uint4*>(target + uint64_t{pitch} * static_cast<unsigned>(below)) = values;
  }
}

}  // namespace ort_ops::attention
