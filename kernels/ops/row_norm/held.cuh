// The usual case: a team holds its row in registers, four neighbouring elements at a time, and reads it only once.
#pragma once

#include "ops/row_norm/operator.h"
#include "primitives/cuda/rows.cuh"

namespace ort_ops::cuda {

constexpr int kMostHeld = 16;  // elements for each thread
constexpr int kHeldThreads = 512;

// One thread's elements of a row, as they are stored. Those past the row's end are zeros.
template <class T, int kHeld = kMostHeld>
class Held {
  static constexpr int kQuads = kHeld / 4;
  using Quad = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

 public:
  // A null tensor reads as zeros. `quads` counts those of the row.
  __device__ __forceinline__ Held(Team team, const T* tensor, int64_t start, int quads) {
#pragma unroll
    for (int k = 0; k < kQuads; ++k) {
      const int place = team.lane() + k * team.lanes();
      const Quad quad = tensor && place < quads ? __ldg(reinterpret_cast<const Quad*>(tensor + start) + place) : Quad{};
      memcpy(pack_.words + k * sizeof(Quad) / 4, &quad, sizeof(Quad));
    }
  }

  __device__ __forceinline__ explicit Held(const float (&values)[kHeld]) : pack_(Pack<T, kHeld>::rounded(values)) {}

  __device__ __forceinline__ float operator[](int index) const { return widen(pack_.get(index)); }

  __device__ __forceinline__ void store(Team team, T* row, int quads) const {
#pragma unroll
    for (int k = 0; k < kQuads; ++k) {
      const int place = team.lane() + k * team.lanes();
      Quad quad;
      memcpy(&quad, pack_.words + k * sizeof(Quad) / 4, sizeof(Quad));
      if (place < quads) reinterpret_cast<Quad*>(row)[place] = quad;
    }
  }

 private:
  Pack<T, kHeld> pack_;
};

// The deviations from the centre, and zeros past the row's end.
template <class T, int kHeld>
__device__ __forceinline__ void deviate(Team team, const Held<T, kHeld>& x, float centre, int quads,
                                        float (&deviations)[kHeld]) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) deviations[i] = x[i] - (team.lane() + i / 4 * team.lanes() < quads ? centre : 0);
}

template <class T>
__global__ void __launch_bounds__(kHeldThreads) row_norm_kernel(Team team, RowNormPass<T> pass) {
  constexpr int kHeld = kMostHeld;
  const auto& norm = pass.norm;
  const int64_t row = team.index(), start = row * norm.shape.width;
  const int quads = row < norm.shape.rows ? norm.shape.width / 4 : 0;
  Held<T> x(team, pass.x, start, quads);
  const Held<T> residual(team, pass.residual, start, quads);
  float values[kHeld], total[] = {0}, squares[] = {0};
  if (pass.residual) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = x[i] + residual[i];
    x = Held<T>(values);
  }
  if (pass.sum) x.store(team, pass.sum + start, quads);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) total[0] += x[i];
  if (norm.centred) team.add_up(total);
  deviate(team, x, norm.centre(total[0]), quads, values);
#pragma unroll
  for (float deviation : values) squares[0] += deviation * deviation;
  team.add_up(squares);
  const float inverse = norm.inverse_deviation(squares[0]);
  const Held<float> scale(team, pass.scale, 0, quads), bias(team, pass.bias, 0, quads);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) values[i] = values[i] * inverse * scale[i] + bias[i];
  Held<T>(values).store(team, pass.y + start, quads);
}

// Adds up the sums of the block's teams, into one row. The whole block must call it.
template <int kHeld>
__device__ __forceinline__ void add_up_teams(Team team, const float (&sums)[kHeld], int width, float* out) {
  __shared__ __align__(16) float rows[kHeldThreads * kHeld];
  __syncthreads();
  Held<float, kHeld>(sums).store(team, rows + team.place() * width, width / 4);
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (int place = 0; place < team.per_block(); ++place) total += rows[place * width + column];
    out[column] = total;
  }
}

// Each team takes many rows, and keeps their sums for dScale and dBias. `parts` is [blocks, 2, width], or null.
template <class T, int kHeld>
__global__ void __launch_bounds__(kHeldThreads) row_norm_grad_kernel(Team team, RowNormGradPass<T> pass, float* parts) {
  const auto& norm = pass.norm;
  const int width = norm.shape.width, teams = gridDim.x * team.per_block();
  const Held<float, kHeld> scale(team, pass.scale, 0, width / 4);
  float d_scale[kHeld] = {}, d_bias[kHeld] = {};
#pragma unroll 1
  for (int64_t row = team.index(); row - team.place() < norm.shape.rows; row += teams) {
    const int64_t start = row * width;
    const int quads = row < norm.shape.rows ? width / 4 : 0;
    const Held<T, kHeld> x(team, pass.x, start, quads), d_y(team, pass.d_y, start, quads),
        d_sum(team, pass.d_sum, start, quads);
    float values[kHeld], first[2] = {}, second[2] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) first[0] += x[i], first[1] += d_y[i] * scale[i];
    if (norm.centred) team.add_up(first);
    deviate(team, x, norm.centre(first[0]), quads, values);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) second[0] += values[i] * values[i], second[1] += d_y[i] * scale[i] * values[i];
    team.add_up(second);
    if (quads == 0) continue;
    const NormSlope<float> slope(norm, first[1], second[0], second[1]);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      d_scale[i] += d_y[i] * (values[i] * slope.inverse);
      d_bias[i] += d_y[i];
      values[i] = slope(values[i], d_y[i] * scale[i]) + d_sum[i];
    }
    if (pass.d_x) Held<T, kHeld>(values).store(team, pass.d_x + start, quads);
  }
  if (!parts) return;
  add_up_teams(team, d_scale, width, parts + blockIdx.x * 2 * width);
  add_up_teams(team, d_bias, width, parts + (blockIdx.x * 2 + 1) * width);
}

}  // namespace ort_ops::cuda
