// Writes a product's sums to their target, or keeps those of a cut tile until all its parts are there.
#pragma once

#include "primitives/cuda/pack.cuh"
#include "primitives/cuda/tf32x3/factors.cuh"
#include "primitives/cuda/tf32x3/schedule.cuh"

namespace ort_ops::cuda::tf32x3 {

// A lane's four columns of one row.
using Quad = float[4];

struct Results {
  Target target;
  int rows, columns;
  bool in_quads;  // whether quads are whole, and aligned in memory
  float4* kept;   // [cut pieces, bands, halves, threads]

  Results(const Product& product, float4* kept)
      : target(product.out), rows(product.rows), columns(product.columns), kept(kept) {
    const Places& at = target.places;
    in_quads = at.column_step == 1 && (columns | at.outer_step | at.middle_step | at.inner_step) % 4 == 0 &&
               is_aligned(target.data) && is_aligned(target.addend) && is_aligned(target.bias);
  }

  __device__ float4* kept_by(const Schedule& schedule, int cut_piece, int thread) const {
    return kept + cut_piece * (schedule.tile_rows * schedule.tile_columns / 4) + thread;
  }

  // The quads of one row in kBands bands from the column `left` on.
  template <int kBands>
  __device__ __forceinline__ void write(Quad (&quads)[kBands], int row, int left) const {
    if (row >= rows) return;
    left += lane_index() % 4 * 4;
    const int64_t step = target.places.column_step, first = target.places.of_row(row) + left * step;
    const int count = columns - left;
    if (target.bias && target.bias_by_row) {
      const float bias = target.bias[row];
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) quads[i / 4][i % 4] += bias;
    } else if (target.bias) {
      add(quads, target.bias + left, 1, count);
    }
    if (target.addend) add(quads, target.addend + first, step, count);
    if (in_quads) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const Quad& quad = quads[band];
        float4* to = reinterpret_cast<float4*>(target.data + first + band * kBand);
        if (band * kBand < count) *to = {quad[0], quad[1], quad[2], quad[3]};
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        const int column = i / 4 * kBand + i % 4;
        if (column < count) target.data[first + column * step] = quads[i / 4][i % 4];
      }
    }
  }

 private:
  template <int kBands>
  __device__ __forceinline__ void add(Quad (&quads)[kBands], const float* from, int64_t step, int count) const {
    Quad terms[kBands] = {};
    if (in_quads) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        float4 term{};
        if (band * kBand < count) term = *reinterpret_cast<const float4*>(from + band * kBand);
        terms[band][0] = term.x, terms[band][1] = term.y, terms[band][2] = term.z, terms[band][3] = term.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        const int column = i / 4 * kBand + i % 4;
        if (column < count) terms[i / 4][i % 4] = from[column * step];
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) quads[i / 4][i % 4] += terms[i / 4][i % 4];
  }
};

// The grid is [cut tiles, bands, halves], and a thread adds the parts of the quad that its namesake kept.
template <class Reader>
__global__ void add_cut_tiles(Schedule schedule, Results results) {
  const int slots = schedule.tile_columns / kBand * 2, tile = blockIdx.x / slots, slot = blockIdx.x % slots;
  Quad sum[1] = {};
#pragma unroll 8
  for (int part = 0; part < schedule.parts; ++part) {
    const int cut_piece = part * schedule.cut_tiles.value() + tile;
    const float4 term = results.kept_by(schedule, cut_piece, threadIdx.x)[slot * blockDim.x];
    sum[0][0] += term.x, sum[0][1] += term.y, sum[0][2] += term.z, sum[0][3] += term.w;
  }
  const Piece piece = schedule.piece(schedule.whole_tiles + tile);
  const int row = piece.top + threadIdx.x / kWarpSize * kWarpRows + Reader::row_of(slot % 2);
  results.write(sum, row, piece.left + slot / 2 * kBand);
}

}  // namespace ort_ops::cuda::tf32x3
