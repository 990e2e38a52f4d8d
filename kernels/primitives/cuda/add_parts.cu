#include "primitives/cuda/sum.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kPartsThreads = 512;

// A block's threads form [2^rows_log2, columns]: each column makes one sum.
template <class T>
__global__ void __launch_bounds__(kPartsThreads) add_parts_kernel(int64_t outputs, int64_t count, Divisor<int64_t> n,
                                                                  int rows_log2, const Wide<T>* parts, Sums<T> sums) {
  constexpr int kThreadsLog2 = floor_log2(kPartsThreads);
  const int columns_log2 = kThreadsLog2 - rows_log2;
  const int64_t output = (int64_t{blockIdx.x} << columns_log2) + (threadIdx.x & ((1 << columns_log2) - 1));
  Wide<T> total = 0;
  if (output < outputs) {
    int64_t slab = output;
    const int64_t channel = n.split(slab);
    total = strided_sum(parts + slab * count * n.value() + channel, n.value(), threadIdx.x >> columns_log2,
                        1 << rows_log2, count);
  }
  total = column_sum<kPartsThreads>(total, columns_log2);
  if (threadIdx.x >> columns_log2 == 0 && output < outputs) sums.set(output, total);
}

}  // namespace
}  // namespace cuda

template <class T>
void add_parts(Cuda& call, const Layout& layout, const Wide<T>* parts, Sums<T> sums) {
  using namespace cuda;
  const int rows_log2 = ceil_log2(lesser(ceil_div(layout.pre, kLoadsAtOnce), kPartsThreads));
  call.launch(add_parts_kernel<T>, ceil_div(layout.small_size(), kPartsThreads >> rows_log2), kPartsThreads,
              layout.small_size(), layout.pre, layout.n, rows_log2, parts, sums);
}

#define INSTANTIATE(T) template void add_parts(Cuda&, const Layout&, const Wide<T>*, Sums<T>);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
