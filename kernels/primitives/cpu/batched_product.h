#pragma once

#include "primitives/batched_product.h"
#include "primitives/cpu/gemm.h"
#include "primitives/cpu/widened.h"

namespace ort_ops {

template <class T, class Out>
void multiply_batch(Cpu& call, const BatchedProduct<T, Out>& job) {
  using A = Wide<T>;
  constexpr int64_t kEnoughProducts = 8;  // for each to have one thread
  const cpu::ProductSize size{job.rows, job.columns, job.depth};
  const int64_t area = job.rows * job.columns;
  cpu::Widened<Out> wide(call);
  A* out = wide.output(job.out, job.count * area);
  const auto multiply = [&](int64_t index, auto&... threads) {
    cpu::gemm<A>(threads..., size, {job.left.data + index * job.left.step, job.left_stride(), job.left.transposed},
                 {job.right.data + index * job.right.step, job.right_stride(), job.right.transposed},
                 {out + index * area, job.columns, job.adds ? out + index * area : nullptr});
  };
  if (job.count < kEnoughProducts) {
    for (int64_t index = 0; index < job.count; ++index) multiply(index, call);
  } else {
    call.parallel_for(job.count, area * ceil_div(job.depth, 16), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) multiply(index);
    });
  }
  wide.finish();
}

}  // namespace ort_ops
