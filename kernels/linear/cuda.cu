#include "common/cuda/loops.cuh"
#include "common/registry.h"
#include "linear/cublas_lt.cuh"
#include "linear/operator.h"

namespace ort_ops {
namespace cuda {
namespace {

template <class T>
__global__ void fill_kernel(T* out, int64_t size, Divisor<int64_t> columns, int64_t stride, const T* addend,
                            const Wide<T>* bias) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= size) return;
  int64_t row = index;
  const int64_t column = columns.split(row);
  out[row * stride + column] = narrow<T>((bias ? bias[column] : 0) + (addend ? widen(addend[index]) : 0));
}

// Sets [rows, columns] of `out` to the bias plus the addend, either of which may be null.
template <class T>
void fill(Cuda& call, T* out, int64_t rows, int64_t columns, int64_t stride, const T* addend = nullptr,
          const Wide<T>* bias = nullptr) {
  call.launch(fill_kernel<T>, ceil_div(rows * columns, kThreads), kThreads, out, rows * columns, columns, stride,
              addend, bias);
}

}  // namespace
}  // namespace cuda

template <class T, class Out>
void multiply(Cuda& call, const Multiplication<T, Out>& job) {
  using namespace cuda;
  if (greater(greater(job.rows, job.stride()), greater(job.depth, greater(job.left.stride, job.right.stride))) >
      INT32_MAX) {
    fail("On CUDA, a matrix needs fewer than 2^31 rows and columns. Use a smaller batch.");
  }
  if (job.padding) fill(call, job.out + job.columns, job.rows, job.padding, job.stride());
  if (job.depth == 0) return fill(call, job.out, job.rows, job.columns, job.stride(), job.addend, job.bias);

  const auto attempt = [&](const Out* addend, const auto* bias) {
    const ElementType bias_type = bias ? kElementType<std::decay_t<decltype(*bias)>> : ElementType::kAny;
    const ProductForm form{
        job.rows,        job.columns,       job.depth, job.left.stride,     job.right.stride,     job.stride(),
        kElementType<T>, kElementType<Out>, bias_type, job.left.transposed, job.right.transposed, job.tf32};
    return try_to_multiply(call, form, {job.left.data, job.right.data, job.out, addend, bias});
  };
  if (attempt(job.addend, job.bias)) return;
  if (job.bias) {
    fill(call, job.out, job.rows, job.columns, job.stride(), job.addend, job.bias);
    if (attempt(job.out, static_cast<const Out*>(nullptr))) return;
  }
  fail("cuBLASLt cannot multiply %s on this GPU. Use another type.", describe(kElementType<T>).c_str());
}

static const Registration<Cuda, Linear, LinearGrad> registration;

}  // namespace ort_ops
