#include "ops/weight_copies/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/tensor_list.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kCopyThreads = 256, kQuadsPerThread = 4, kCopyBlockSize = kCopyThreads * kQuadsPerThread * 4;

template <class From, class To>
using CopyList = TensorList<RowCopy<From, To>, kCopyBlockSize>;

template <class T>
struct alignas(lesser(4 * sizeof(T), size_t{16})) Quad {
  T values[4];

  __device__ static bool fits(const T* data) { return reinterpret_cast<uintptr_t>(data) % alignof(Quad) == 0; }
};

template <class To, class From>
__device__ To converted(From value) {
  if constexpr (std::is_same_v<From, To>) {
    return value;
  } else {
    return narrow<To>(value);
  }
}

template <class From, class To>
__global__ void __launch_bounds__(kCopyThreads) copy_rows(const __grid_constant__ CopyList<From, To> list) {
  int64_t begin;
  const RowCopy<From, To> copy = list.mine(begin);
  const int64_t first_row = begin / copy.width, first_column = begin % copy.width;
  const int count = lesser(copy.size - begin, kCopyBlockSize);
  // Within a block, 32 bits are enough.
  const unsigned width = lesser(copy.width, kCopyBlockSize), room = lesser(copy.width - first_column, kCopyBlockSize);
  const auto offset = [&](unsigned i, int64_t stride) {
    if (i < room) return first_row * stride + first_column + i;
    return (first_row + 1 + (i - room) / width) * stride + (i - room) % width;
  };
  if (copy.width % 4 || !Quad<From>::fits(copy.from) || !Quad<To>::fits(copy.to)) {
    for (int i = threadIdx.x; i < count; i += kCopyThreads) {
      copy.to[offset(i, copy.to_stride)] = converted<To>(copy.from[offset(i, copy.from_stride)]);
    }
    return;
  }
  Quad<From> quads[kQuadsPerThread] = {};
#pragma unroll
  for (int turn = 0; turn < kQuadsPerThread; ++turn) {
    const int i = (turn * kCopyThreads + threadIdx.x) * 4;
    if (i < count) quads[turn] = *reinterpret_cast<const Quad<From>*>(copy.from + offset(i, copy.from_stride));
  }
#pragma unroll
  for (int turn = 0; turn < kQuadsPerThread; ++turn) {
    const int i = (turn * kCopyThreads + threadIdx.x) * 4;
    Quad<To> quad;
#pragma unroll
    for (int j = 0; j < 4; ++j) quad.values[j] = converted<To>(quads[turn].values[j]);
    if (i < count) *reinterpret_cast<Quad<To>*>(copy.to + offset(i, copy.to_stride)) = quad;
  }
}

}  // namespace
}  // namespace cuda

template <class From, class To>
void copy_all(Cuda& call, const std::vector<RowCopy<From, To>>& copies) {
  using namespace cuda;
  CopyList<From, To>::for_each(copies, [&](const CopyList<From, To>& list) {
    call.launch(copy_rows<From, To>, list.blocks(), kCopyThreads, list);
  });
}

static const Registration<Cuda, Narrow, JoinThree, SplitThree> registration;

}  // namespace ort_ops
