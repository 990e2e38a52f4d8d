#include "ops/sum_of_squares/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/pack.cuh"
#include "primitives/cuda/tensor_list.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kSquareThreadsLog2 = 8, kSquareThreads = 1 << kSquareThreadsLog2, kSquareBlockSize = 8192;

template <class T>
using SquaredList = TensorList<Squared<T>, kSquareBlockSize>;

template <class T>
__global__ void __launch_bounds__(kSquareThreads)
    square_parts(const __grid_constant__ SquaredList<T> list, double* parts) {
  constexpr int kPacks = kSquareBlockSize / kSquareThreads / kPackSize<T>;
  int64_t begin;
  const Squared<T> tensor = list.mine(begin);
  const T* values = tensor.values + begin;
  const int count = lesser(tensor.size - begin, kSquareBlockSize);
  double sum = 0;
  // Both ways add in the same order, so the address does not change the result.
  if (count == kSquareBlockSize && is_aligned(values)) {
#pragma unroll 8
    for (int turn = 0; turn < kPacks; ++turn) {
      const auto pack = Pack<T>::load(values + (turn * kSquareThreads + threadIdx.x) * kPackSize<T>);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) sum = fma(double{widen(pack.get(i))}, double{widen(pack.get(i))}, sum);
    }
  } else {
    for (int first = threadIdx.x * kPackSize<T>; first < count; first += kSquareThreads * kPackSize<T>) {
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        const double value = first + i < count ? widen(values[first + i]) : 0;
        sum = fma(value, value, sum);
      }
    }
  }
  sum = group_sum(sum, kSquareThreadsLog2);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

template <class T>
__global__ void add_square_parts(const __grid_constant__ SquaredList<T> list, const double* parts) {
  double sum = 0;
#pragma unroll 4
  for (int64_t at = list.first_blocks[blockIdx.x] + threadIdx.x; at < list.first_blocks[blockIdx.x + 1];
       at += kSquareThreads) {
    sum += parts[at];
  }
  sum = group_sum(sum, kSquareThreadsLog2);
  if (threadIdx.x == 0) *list.tensors[blockIdx.x].sum = sum;
}

}  // namespace
}  // namespace cuda

template <class T>
void sum_squares(Cuda& call, const std::vector<Squared<T>>& tensors) {
  using namespace cuda;
  SquaredList<T>::for_each(tensors, [&](const SquaredList<T>& list) {
    double* parts = call.scratch<double>(list.blocks());
    call.launch(square_parts<T>, list.blocks(), kSquareThreads, list, parts);
    call.launch(add_square_parts<T>, list.count, kSquareThreads, list, parts);
  });
}

static const Registration<Cuda, SumOfSquares> registration;

}  // namespace ort_ops
