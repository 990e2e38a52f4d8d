#include "ops/seeded_dropout/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/rows.cuh"

namespace ort_ops {
namespace cuda {
namespace {

// A block takes a span long enough to repay working out the step's keys.
constexpr int kDropoutThreadsLog2 = 7, kDropoutSpan = 4096;

template <class T>
__global__ void __launch_bounds__(1 << kDropoutThreadsLog2) dropout_kernel(DropoutPass<T> pass) {
  __shared__ DropoutMask<Wide<T>> shared_mask;
  if (threadIdx.x == 0) shared_mask = pass.mask();
  __syncthreads();
  const DropoutMask<Wide<T>> mask = shared_mask;
  const int64_t start = int64_t{blockIdx.x} * kDropoutSpan;
  const uint32_t base = residue(start);
  sweep<T>(Team{kDropoutThreadsLog2}, start, lesser(pass.size - start, kDropoutSpan), {pass.x}, pass.y,
           [&](uint32_t column, auto& values) {
#pragma unroll
             for (int i = 0; i < count_of(values); ++i) values[0][i] *= mask.factor(base, column + i);
           });
}

}  // namespace
}  // namespace cuda

template <class T>
void evaluate(Cuda& call, const DropoutPass<T>& pass) {
  using namespace cuda;
  call.launch(dropout_kernel<T>, ceil_div(pass.size, kDropoutSpan), 1 << kDropoutThreadsLog2, pass);
}

static const Registration<Cuda, SeededDropout> registration;

}  // namespace ort_ops
