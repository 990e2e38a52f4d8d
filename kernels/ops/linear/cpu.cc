#include <algorithm>

#include "ops/linear/score_cpu.h"
#include "plugin/registry.h"
#include "primitives/cpu/gemm.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {

template <class T>
static float* widened(Cpu& call, const T* values, int64_t count) {
  float* wide = call.scratch<float>(count);
  call.parallel_for(count, 1,
                    [&](int64_t begin, int64_t end) { cpu::widen_chunk(values + begin, end - begin, wide + begin); });
  return wide;
}

// A longer running sum would drift in float32, so each slice of the depth is summed by itself.
template <class T, class Out>
static void multiply_in_slices(Cpu& call, const Multiplication<T, Out>& job, cpu::Product<Wide<T>> out) {
  using A = Wide<T>;
  constexpr int64_t kSliceDepth = 1 << 16;
  const auto multiply_slice = [&](int64_t k, cpu::Product<A> to) {
    cpu::gemm<A>(call, {job.rows, job.columns, lesser(kSliceDepth, job.depth - k)},
                 {job.left.at(0, k), job.left.stride, job.left.transposed},
                 {job.right.at(k, 0), job.right.stride, job.right.transposed}, to);
  };
  multiply_slice(0, out);
  A* part = call.scratch<A>(job.depth > kSliceDepth ? job.rows * job.columns : 0);
  for (int64_t k = kSliceDepth; k < job.depth; k += kSliceDepth) {
    multiply_slice(k, {part, job.columns});
    for (int64_t row = 0; row < job.rows; ++row) {
      for (int64_t j = 0; j < job.columns; ++j) out.data[row * out.stride + j] += part[row * job.columns + j];
    }
  }
}

template <class T, class Out>
void multiply(Cpu& call, const Multiplication<T, Out>& job) {
  using A = Wide<T>;
  const auto multiply_into = [&](A* out, const A* addend, const A* bias) {
    multiply_in_slices<T, Out>(call, job, {out, job.stride, addend, bias});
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

static const Registration<Cpu, Linear, LinearGrad, LinearCrossEntropy, LinearCrossEntropyGrad> registration;

}  // namespace ort_ops
