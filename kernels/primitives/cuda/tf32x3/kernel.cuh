// The kernel of a 3xTF32 product. One thread fetches the right factor, and the groups of warps take turns at the tensor
// cores: while one multiplies, the others add up their last layer and split their next.
#pragma once

#include "primitives/cuda/tf32x3/results.cuh"

namespace ort_ops::cuda::tf32x3 {

constexpr int kStages = 4, kFactorAlignment = 1024;

// Layers of the right factor in shared memory. The nth that a block uses lies in stage n % kStages.
template <int kColumns>
struct Ring {
  uint4 stages[kStages][2][kColumns][kHeld];
  Barrier filled[kStages], emptied[kStages];

  __device__ void fetch_all(const Schedule& schedule, const Parts& right) {
    unsigned turn = 0;
    for (int index = blockIdx.x; index < schedule.pieces; index += gridDim.x) {
      const Piece piece = schedule.piece(index);
      for (int layer = piece.first_layer; layer < piece.end_layer; ++layer, ++turn) {
        const int stage = turn % kStages;
        if (turn >= kStages) emptied[stage].wait(turn / kStages - 1);
        filled[stage].arrive_and_announce(sizeof(stages[0]));
        for (int part = 0; part < 2; ++part) {
          filled[stage].start_copy(stages[stage][part], right.at(layer, part, piece.left), sizeof(stages[0][0]));
        }
      }
    }
  }
};

using LeftParts = Tf32x3Core::Operand<4>[kHeld / 2];

__device__ __forceinline__ void split_layer(Held& held, int terms, LeftParts& left) {
  if (terms < kLayer) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (term_of(lane_index() % 4, i) >= terms) held.values[0][i] = held.values[1][i] = 0;
    }
  }
#pragma unroll
  for (int step = 0; step < kHeld / 2; ++step) {
    Words<4> raw;
#pragma unroll
    for (int i = 0; i < 4; ++i) raw.words[i] = __float_as_uint(held.values[i % 2][2 * step + i / 2]);
    left[step] = Tf32x3Core::prepare(raw);
    complete(left[step].large), complete(left[step].small);
  }
}

// The small products come first, while the sums are small too, and so lose nothing to the cores' rounding.
template <int kCount>
__device__ __forceinline__ void start_layer(float (&sums)[kCount], LeftParts& left, uint32_t large, uint32_t small) {
  begin_products();
  start_product<false>(sums, left[0].small, describe_factor(large, 0));
#pragma unroll
  for (int step = 1; step < kHeld / 2; ++step)
    start_product<true>(sums, left[step].small, describe_factor(large, step));
#pragma unroll
  for (int step = 0; step < kHeld / 2; ++step)
    start_product<true>(sums, left[step].large, describe_factor(small, step));
#pragma unroll
  for (int step = 0; step < kHeld / 2; ++step)
    start_product<true>(sums, left[step].large, describe_factor(large, step));
}

template <int kColumns, class Reader>
__device__ __forceinline__ void multiply_pieces(const Schedule& schedule, const Image& image, int depth,
                                                Ring<kColumns>& ring, const Results& results) {
  constexpr int kGroups = groups_for(kColumns), kBands = kColumns / kBand;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0), group = warp / 4;
  if (group == kGroups - 1) pass_turn_to(0);
  Piece next = schedule.piece(blockIdx.x);
  Reader reader(image, next.top + warp * kWarpRows);
  Held held = reader.read(image, next.first_layer);
  float sums[kColumns / 2] = {};
  unsigned turn = 0;
  for (int index = blockIdx.x; index < schedule.pieces; index += gridDim.x) {
    const Piece piece = next;
    Quad totals[2][kBands] = {};
#pragma unroll 1
    for (int layer = piece.first_layer; layer < piece.end_layer; ++layer, ++turn) {
      LeftParts left;
      split_layer(held, depth - layer * kLayer, left);
      int ahead = layer + 1;
      if (ahead == piece.end_layer) {
        next = schedule.piece(index + gridDim.x < schedule.pieces ? index + gridDim.x : index);
        reader = Reader(image, next.top + warp * kWarpRows);
        ahead = next.first_layer;
      }
      held = reader.read(image, ahead);
      const int stage = turn % kStages;
      ring.filled[stage].wait(turn / kStages);
      await_turn(group);
      start_layer(sums, left, shared_address(ring.stages[stage][0]), shared_address(ring.stages[stage][1]));
      pass_turn_to((group + 1) % kGroups);
      finish_products(sums);
      if (lane_index() == 0) ring.emptied[stage].arrive();
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) totals[i / 2 % 2][i / 8][i / 4 % 2 * 2 + i % 2] += sums[i];
    }
    if (index < schedule.whole_tiles) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        results.write(totals[half], piece.top + warp * kWarpRows + Reader::row_of(half), piece.left);
      }
    } else {
      float4* kept = results.kept_by(schedule, index - schedule.whole_tiles, threadIdx.x);
#pragma unroll
      for (int slot = 0; slot < 2 * kBands; ++slot) {
        const Quad& quad = totals[slot % 2][slot / 2];
        kept[slot * kGroups * kGroupThreads] = {quad[0], quad[1], quad[2], quad[3]};
      }
    }
  }
  if (group == 0) await_turn(0);  // so that no barrier is left half full
}

// The last group is there for the one thread that fetches, and gives most of its registers to the others.
template <int kColumns, class Reader>
__global__ void __launch_bounds__((groups_for(kColumns) + 1) * kGroupThreads, 1)
    multiply_tf32x3(const __grid_constant__ Schedule schedule, const __grid_constant__ Image left, int depth,
                    Parts right, const __grid_constant__ Results results) {
  constexpr int kGroups = groups_for(kColumns);
  extern __shared__ char shared[];
  auto& ring = *reinterpret_cast<Ring<kColumns>*>(shared + -shared_address(shared) % kFactorAlignment);
  if (threadIdx.x < kStages) ring.filled[threadIdx.x].initialise(1), ring.emptied[threadIdx.x].initialise(4 * kGroups);
  __syncthreads();
  if (threadIdx.x >= kGroups * kGroupThreads) {
    shed_registers<32>();
    if (threadIdx.x == kGroups * kGroupThreads) ring.fetch_all(schedule, right);
  } else {
    claim_registers<kGroups == 2 ? 232 : 160>();
    multiply_pieces<kColumns, Reader>(schedule, left, depth, ring, results);
  }
}

}  // namespace ort_ops::cuda::tf32x3
