#include <algorithm>

#include "common/cpu/gemm.h"
#include "common/cpu/loops.h"
#include "common/registry.h"
#include "linear/operator.h"

namespace ort_ops {

template <class T>
static float* widened(Cpu& call, const T* values, int64_t count) {
  float* wide = call.scratch<float>(count);
  call.parallel_for(count, 1,
                    [&](int64_t begin, int64_t end) { cpu::widen_chunk(values + begin, end - begin, wide + begin); });
  return wide;
}

template <class T, class Out>
void multiply(Cpu& call, const Multiplication<T, Out>& job) {
  using A = Wide<T>;
  const auto multiply_into = [&](A* out, const A* addend, const A* bias) {
    cpu::gemm<A>(call, {job.rows, job.columns, job.depth}, {job.left.data, job.left.stride, job.left.transposed},
                 {job.right.data, job.right.stride, job.right.transposed}, {out, job.stride, addend, bias});
    for (int64_t row = 0; job.stride > job.columns && row < job.rows; ++row) {
      std::fill_n(out + row * job.stride + job.columns, job.stride - job.columns, A(0));
    }
  };
  if constexpr (std::is_same_v<Out, A>) {
    multiply_into(job.out, job.addend, job.bias);
  } else {
    const int64_t size = job.rows * job.stride;
    A* wide = job.addend ? widened(call, job.addend, size) : call.scratch<A>(size);
    multiply_into(wide, job.addend ? wide : nullptr, job.bias ? widened(call, job.bias, job.columns) : nullptr);
    map(call, size, Identity{}, Outputs<T, 1>{job.out}, Dense<A>{wide});
  }
}

static const Registration<Cpu, Linear, LinearGrad> registration;

}  // namespace ort_ops
