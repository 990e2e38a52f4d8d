// How the tensor-core kernels share out their work.
//
// A block owns some rows (queries, or keys) and steps through the rows of the other kind. Each warp takes `kStrips`
// strips of 16 of its own rows, and keeps what it computes for them in registers.
#pragma once

#include "ops/attention/problem.h"
#include "primitives/cuda/divisor.cuh"
#include "primitives/cuda/mma.cuh"

namespace ort_ops::attention {

using namespace cuda::mma;

constexpr float kLog2E = 1.4426950408889634f;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

// With `kHeld_`, a warp keeps its own rows' operands in registers too. `kBlocks_` should fit one multiprocessor.
template <class Core_, int kSize_, int kStrips_, int kWarps_, int kStep_, bool kHeld_, int kBlocks_>
struct Tiling {
  using Core = Core_;
  using T = typename Core::Element;
  static constexpr int kSize = kSize_, kStrips = kStrips_, kWarps = kWarps_, kStep = kStep_, kBlocks = kBlocks_;
  static constexpr bool kHeld = kHeld_;
  static constexpr int kThreads = 32 * kWarps, kWarpRows = 16 * kStrips, kRows = kWarps * kWarpRows;
  static constexpr int kPerChunk = 16 / sizeof(T), kChunks = kSize / kPerChunk;
  static constexpr int kPitch = 16 * (kChunks + 1);  // in bytes; the extra chunk avoids bank conflicts
  static constexpr int kOwnBytes = kRows * kPitch, kStepBytes = kStep * kPitch;
};

struct Owner {
  unsigned batch, head;
};

// Blocks are numbered by tile of own rows, then batch, then head.
struct Grid {
  Grid(int64_t batch, int64_t heads, int64_t group, int64_t rows, int tile_rows)
      : batch(batch), heads(heads), group(group), tiles(ceil_div(rows, tile_rows)) {}

  int64_t blocks() const { return int64_t{tiles} * batch.value() * heads.value(); }

  // Returns this block's tile.
  __device__ __forceinline__ int find(Owner& owner) const {
    int index = blockIdx.x;
    owner.head = heads.split(index), owner.batch = batch.split(index);
    return index;
  }

  cuda::Divisor<int> batch, heads, group;
  int tiles;
};

__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

// A lane's share of a warp's result: of 2 kStrips rows, a quarter of the columns.
template <int kStrips, int kColumns>
struct Fragments {
  static constexpr int kOwn = 2 * kStrips;

  float values[kStrips][kColumns / 8][4] = {};

  // Calls `visit(value, own, slot)`, where `own` numbers the lane's rows and `slot` its columns.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (unsigned i = 0; i < kOwn * kColumns / 4; ++i) visit(at(i % kOwn, i / kOwn), i % kOwn, i / kOwn);
  }

  __device__ __forceinline__ float& at(unsigned own, unsigned slot) {
    return values[own / 2][slot / 2][own % 2 * 2 + slot % 2];
  }
};

// Where a lane's row lies among the warp's, and where its column of scores lies in the step.
__device__ __forceinline__ int row_of(int own) { return 8 * own + lane_index() / 4; }
__device__ __forceinline__ int past_first(unsigned slot) { return slot / 2 * 8 + slot % 2; }
__device__ __forceinline__ int column_of(int slot) { return past_first(slot) + lane_index() % 4 * 2; }

// These combine the four lanes that share a row.
__device__ __forceinline__ float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

__device__ __forceinline__ float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

template <class L>
using Scores = Fragments<L::kStrips, L::kStep>;
template <class L>
using Sums = Fragments<L::kStrips, L::kSize>;

// One bit for each of a lane's scores. It is found in a rolled loop, which keeps rare work out of the unrolled code.
template <class L>
struct Marks {
  template <class Test>
  __device__ __forceinline__ void mark(const Test& test) {
#pragma unroll 1
    for (int slot = 0; slot < L::kStep / 4; ++slot) {
#pragma unroll
      for (int own = 0; own < kOwn; ++own) bits |= Bits{test(own, slot)} << (slot * kOwn + own);
    }
  }

  // Marks what dropout keeps. `corner` is the warp's first score's place in the stream.
  __device__ __forceinline__ void draw(const Dropout<float>& dropout, uint32_t corner, int row_step, int column_step) {
    const DropoutMask<float> mask = dropout.mask();
    mark([&](int own, int slot) {
      return mask.scrambler(corner + row_of(own) * row_step + column_of(slot) * column_step) >= mask.threshold;
    });
  }

  __device__ __forceinline__ void drop(const Dropout<float>& dropout, Scores<L>& scores) const {
    if (!dropout.step) return;
    scores.for_each([&](float& x, int own, int slot) { x = (*this)(own, slot) ? x * dropout.any_step.scale : 0; });
  }

  __device__ __forceinline__ bool operator()(int own, int slot) const { return bits >> (slot * kOwn + own) & 1; }

  static constexpr int kOwn = 2 * L::kStrips;
  using Bits = std::conditional_t<kOwn * L::kStep / 4 <= 32, uint32_t, uint64_t>;
  Bits bits = 0;
};

// The same number. What is computed from it stays in its branch, and holds no registers outside.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The least `x` and the greatest `y` of the block's warps. Also waits for the block's copies.
template <class L>
__device__ __forceinline__ int2 widest(int2 range) {
  __shared__ int2 ranges[L::kWarps];
  if (lane_index() == 0) ranges[warp_index()] = range;
  finish_copies();
#pragma unroll
  for (const int2& other : ranges) range = {min(range.x, other.x), max(range.y, other.y)};
  return range;
}

}  // namespace ort_ops::attention
