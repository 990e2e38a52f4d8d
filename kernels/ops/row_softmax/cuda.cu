// A team reads its row twice, the second time from the cache.
#include "ops/row_softmax/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/rows.cuh"

namespace ort_ops {
namespace cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kMostRowThreads) softmax_kernel(Team team, SoftmaxPass<T> pass) {
  using A = Wide<T>;
  const int64_t start = team.index() * pass.shape.width, width = team.index() < pass.shape.rows ? pass.shape.width : 0;
  RunningExpSum<A> running;
  sweep<T>(team, start, width, {pass.x}, nullptr, [&](int64_t, auto& values) { running.add(values[0]); });
  const LogSumExp<A> log_sum = running.over(team);
  sweep<T>(team, start, width, {pass.x}, pass.y, [&](int64_t, auto& values) {
#pragma unroll
    for (A& value : values[0]) value = pass.is_log ? log_sum.log_probability(value) : log_sum.probability(value);
  });
}

template <class T>
__global__ void __launch_bounds__(kMostRowThreads) softmax_grad_kernel(Team team, SoftmaxGradPass<T> pass) {
  using A = Wide<T>;
  using Log = SoftmaxSlope<true>;
  using Plain = SoftmaxSlope<false>;
  const int64_t start = team.index() * pass.shape.width, width = team.index() < pass.shape.rows ? pass.shape.width : 0;
  A total[] = {0};
  sweep<T>(team, start, width, {pass.y, pass.d_y}, nullptr, [&](int64_t, auto& values) {
#pragma unroll
    for (int i = 0; i < count_of(values); ++i) {
      const A y = values[0][i], d_y = values[1][i];
      total[0] += pass.is_log ? Log::term(y, d_y) : Plain::term(y, d_y);
    }
  });
  team.add_up(total);
  sweep<T>(team, start, width, {pass.y, pass.d_y}, pass.d_x, [&](int64_t, auto& values) {
#pragma unroll
    for (int i = 0; i < count_of(values); ++i) {
      const A y = values[0][i], d_y = values[1][i];
      values[0][i] = pass.is_log ? Log::gradient(y, d_y, total[0]) : Plain::gradient(y, d_y, total[0]);
    }
  });
}

}  // namespace
}  // namespace cuda

template <class T>
void evaluate(Cuda& call, const SoftmaxPass<T>& pass) {
  const cuda::RowLaunch launch(pass.shape, cuda::kPackSize<T>, /*packs_each=*/4, /*most_lanes_log2=*/8);
  call.launch(cuda::softmax_kernel<T>, launch.blocks, launch.threads, launch.team, pass);
}

template <class T>
void evaluate(Cuda& call, const SoftmaxGradPass<T>& pass) {
  const cuda::RowLaunch launch(pass.shape, cuda::kPackSize<T>, /*packs_each=*/2, /*most_lanes_log2=*/9);
  call.launch(cuda::softmax_grad_kernel<T>, launch.blocks, launch.threads, launch.team, pass);
}

static const Registration<Cuda, RowSoftmax, RowSoftmaxGrad> registration;

}  // namespace ort_ops
