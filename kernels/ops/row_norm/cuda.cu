#include "ops/row_norm/held.cuh"
#include "plugin/registry.h"

namespace ort_ops {
namespace cuda {
namespace {

// These two take any type, width and alignment. A block reads its row three times, mostly from the cache.
template <class T>
__global__ void __launch_bounds__(kHeldThreads) any_row_norm_kernel(Team team, RowNormPass<T> pass) {
  using A = Wide<T>;
  const auto& norm = pass.norm;
  const int64_t start = team.index() * norm.shape.width, width = team.index() < norm.shape.rows ? norm.shape.width : 0;
  const auto summed = [&](int64_t i) {
    return pass.residual ? narrow<T>(widen(pass.x[start + i]) + widen(pass.residual[start + i])) : pass.x[start + i];
  };
  A total[] = {0}, squares[] = {0};
#pragma unroll 1
  for (int64_t i = team.lane(); i < width; i += team.lanes()) total[0] += widen(summed(i));
  team.add_up(total);
  const A centre = norm.centre(total[0]);
#pragma unroll 1
  for (int64_t i = team.lane(); i < width; i += team.lanes()) {
    const A deviation = widen(summed(i)) - centre;
    squares[0] += deviation * deviation;
  }
  team.add_up(squares);
  const A inverse = norm.inverse_deviation(squares[0]);
#pragma unroll 1
  for (int64_t i = team.lane(); i < width; i += team.lanes()) {
    const T value = summed(i);
    if (pass.sum) pass.sum[start + i] = value;
    pass.y[start + i] = narrow<T>((widen(value) - centre) * inverse * pass.scale[i] + (pass.bias ? pass.bias[i] : 0));
  }
}

// `parts` is [blocks, 2, width], or null.
template <class T>
__global__ void __launch_bounds__(kHeldThreads)
    any_row_norm_grad_kernel(Team team, RowNormGradPass<T> pass, Wide<T>* parts) {
  using A = Wide<T>;
  const auto& norm = pass.norm;
  const int64_t width = norm.shape.width;
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < norm.shape.rows; row += gridDim.x) {
    const T *x = pass.x + row * width, *d_y = pass.d_y + row * width;
    A first[2] = {}, second[2] = {};
#pragma unroll 1
    for (int64_t i = team.lane(); i < width; i += team.lanes()) {
      first[0] += widen(x[i]), first[1] += widen(d_y[i]) * pass.scale[i];
    }
    team.add_up(first);
    const A centre = norm.centre(first[0]);
#pragma unroll 1
    for (int64_t i = team.lane(); i < width; i += team.lanes()) {
      const A deviation = widen(x[i]) - centre;
      second[0] += deviation * deviation, second[1] += widen(d_y[i]) * pass.scale[i] * deviation;
    }
    team.add_up(second);
    const NormSlope<A> slope(norm, first[1], second[0], second[1]);
#pragma unroll 1
    for (int64_t i = team.lane(); i < width; i += team.lanes()) {
      const A deviation = widen(x[i]) - centre, given = widen(d_y[i]);
      const A added = pass.d_sum ? widen(pass.d_sum[row * width + i]) : 0;
      if (pass.d_x) pass.d_x[row * width + i] = narrow<T>(slope(deviation, given * pass.scale[i]) + added);
      if (!parts) continue;
      A* sums = parts + blockIdx.x * 2 * width + i;
      sums[0] = (row == blockIdx.x ? 0 : sums[0]) + given * (deviation * slope.inverse);
      sums[width] = (row == blockIdx.x ? 0 : sums[width]) + given;
    }
  }
}

constexpr int kFoldThreads = 512, kFoldColumnsLog2 = 4;

// Makes dScale and dBias in one launch.
template <class A>
__global__ void __launch_bounds__(kFoldThreads)
    row_norm_fold_kernel(const A* parts, int count, int64_t width, A* d_scale, A* d_bias) {
  const int64_t column = (int64_t{blockIdx.x} << kFoldColumnsLog2) + threadIdx.x % (1 << kFoldColumnsLog2);
  const int first = threadIdx.x >> kFoldColumnsLog2;
  A total =
      column < 2 * width ? strided_sum(parts + column, 2 * width, first, kFoldThreads >> kFoldColumnsLog2, count) : 0;
  total = column_sum<kFoldThreads>(total, kFoldColumnsLog2);
  A* sums = column < width ? d_scale : d_bias;
  if (first == 0 && column < 2 * width && sums) sums[column < width ? column : column - width] = total;
}

template <class... Tensors>
bool can_hold(int64_t width, const Tensors*... tensors) {
  return width % 4 == 0 && width <= kHeldThreads * kMostHeld && (is_aligned(tensors) && ...);
}

Team team_for(int64_t width, int elements_each) {
  return {ceil_log2(lesser(ceil_div(width, elements_each), kHeldThreads))};
}

}  // namespace
}  // namespace cuda

template <class T>
void evaluate(Cuda& call, const RowNormPass<T>& pass) {
  using namespace cuda;
  constexpr int kUsualThreads = 128;
  const auto [rows, width] = pass.norm.shape;
  auto kernel = any_row_norm_kernel<T>;
  Team team = team_for(width, 4);
  if constexpr (!std::is_same_v<T, double>) {
    if (can_hold(width, pass.x, pass.residual, pass.scale, pass.bias, pass.y, pass.sum)) {
      kernel = row_norm_kernel<T>;
      team = team_for(width, kMostHeld);
    }
  }
  const int threads = greater(1 << team.lanes_log2, kUsualThreads);
  call.launch(kernel, ceil_div(rows, threads >> team.lanes_log2), threads, team, pass);
}

template <class T>
void evaluate(Cuda& call, const RowNormGradPass<T>& pass) {
  using namespace cuda;
  using A = Wide<T>;
  const auto [rows, width] = pass.norm.shape;
  auto kernel = any_row_norm_grad_kernel<T>;
  Team team = team_for(greater(width, 4 * kWarpSize), 4);
  int threads = 1 << team.lanes_log2, blocks_per_processor = 2 * kHeldThreads / threads;
  if constexpr (!std::is_same_v<T, double>) {
    if (can_hold(width, pass.d_y, pass.x, pass.d_sum, pass.scale, pass.d_x)) {
      team = team_for(width, kMostHeld);
      // Widths such as 384 and 768 would leave a quarter of the arithmetic idle.
      kernel = width <= 12 << team.lanes_log2 ? row_norm_grad_kernel<T, 12> : row_norm_grad_kernel<T, kMostHeld>;
      // Two blocks share a processor, so that one loads while the other waits at a barrier.
      threads = greater(1 << team.lanes_log2, kHeldThreads / 2);
      blocks_per_processor = kHeldThreads / threads;
    }
  }
  const int blocks = lesser(ceil_div(rows, threads >> team.lanes_log2), Cuda::processors() * blocks_per_processor);
  A* parts = call.scratch<A>(pass.d_scale || pass.d_bias ? blocks * 2 * width : 0);
  call.launch(kernel, blocks, threads, team, pass, parts);
  if (!parts) return;
  call.launch(row_norm_fold_kernel<A>, ceil_div(2 * width, 1 << kFoldColumnsLog2), kFoldThreads, parts, blocks, width,
              pass.d_scale, pass.d_bias);
}

static const Registration<Cuda, RowNorm, RowNormGrad> registration;

}  // namespace ort_ops
