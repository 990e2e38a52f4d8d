#include "ops/first_fault/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/device.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kSearchThreads = 1024, kSearchSpan = 16 * kSearchThreads;

// The first nonzero entry from `begin` on, or `end`. The whole block must call it.
__device__ int64_t first_set(const uint8_t* flags, int64_t begin, int64_t end) {
  __shared__ unsigned long long first;
  __syncthreads();
  if (threadIdx.x == 0) first = end;
  __syncthreads();
  int64_t mine = end;
#pragma unroll 4
  for (int64_t at = begin + threadIdx.x; at < end; at += kSearchThreads) mine = flags[at] ? lesser(mine, at) : mine;
  if (mine < end) atomicMin(&first, mine);
  __syncthreads();
  return first;
}

__global__ void __launch_bounds__(kSearchThreads) flag_spans(const uint8_t* bad, int64_t count, uint8_t* flags) {
  const int64_t begin = int64_t{blockIdx.x} * kSearchSpan, end = lesser(begin + kSearchSpan, count);
  const bool has_fault = first_set(bad, begin, end) < end;
  if (threadIdx.x == 0) flags[blockIdx.x] = has_fault;
}

template <class T>
__global__ void __launch_bounds__(kSearchThreads)
    write_verdict(Verdict<T> verdict, const uint8_t* flags, int64_t spans) {
  const int64_t begin = flags ? lesser(first_set(flags, 0, spans) * kSearchSpan, verdict.count) : 0;
  const int64_t first = first_set(verdict.bad, begin, lesser(begin + kSearchSpan, verdict.count));
  if (threadIdx.x == 0) verdict.write(first);
}

}  // namespace
}  // namespace cuda

template <class T>
void judge(Cuda& call, const Verdict<T>& verdict) {
  using namespace cuda;
  const int64_t spans = ceil_div(verdict.count, kSearchSpan);
  uint8_t* flags = call.scratch<uint8_t>(spans > 1 ? spans : 0);
  if (flags) call.launch(flag_spans, spans, kSearchThreads, verdict.bad, verdict.count, flags);
  call.launch(write_verdict<T>, 1, kSearchThreads, verdict, flags, spans);
}

static const Registration<Cuda, FirstFault> registration;

}  // namespace ort_ops
