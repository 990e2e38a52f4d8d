#include <algorithm>

#include "common/cpu/gemm.h"
#include "common/cpu/loops.h"
#include "common/registry.h"
#include "linear/operator.h"

namespace ort_ops {

template <class T, class Out>
void multiply(Cpu& call, const Multiplication<T, Out>& job) {
  using A = Wide<T>;
  const int64_t stride = job.stride(), size = job.rows * stride;
  const auto multiply_into = [&](A* out, const A* addend) {
    cpu::gemm<A>(call, {job.rows, job.columns, job.depth}, {job.left.data, job.left.stride, job.left.transposed},
                 {job.right.data, job.right.stride, job.right.transposed}, {out, stride, addend, job.bias});
    for (int64_t row = 0; job.padding && row < job.rows; ++row) {
      std::fill_n(out + row * stride + job.columns, job.padding, A(0));
    }
  };
  if constexpr (std::is_same_v<Out, A>) {
    multiply_into(job.out, job.addend);
  } else {
    A* wide = call.scratch<A>(size);
    if (job.addend) {
      call.parallel_for(size, 1, [&](int64_t begin, int64_t end) {
        cpu::widen_chunk(job.addend + begin, end - begin, wide + begin);
      });
    }
    multiply_into(wide, job.addend ? wide : nullptr);
    map(call, size, Identity{}, Outputs<T, 1>{job.out}, Dense<A>{wide});
  }
}

static const Registration<Cpu, Linear, LinearGrad> registration;

}  // namespace ort_ops
