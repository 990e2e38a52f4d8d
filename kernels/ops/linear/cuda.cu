// cuBLASLt's fastest kernels need strides and sizes of whole packs, and are several times as fast as its others. Large
// products are therefore brought into that form, a step at a time.
#include <algorithm>

#include "ops/linear/moves.cuh"
#include "ops/linear/score.cuh"
#include "plugin/registry.h"
#include "primitives/cuda/cublas_lt.cuh"
#include "primitives/cuda/loops.cuh"
#include "primitives/cuda/tf32x3/product.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr double kLargeProduct = 5e8;  // multiply-adds
constexpr int64_t kLongSide = 256;
constexpr int64_t kUnit = 8;  // elements that make whole packs in every type

template <class T, class Out>
void multiply_as_it_is(Cuda& call, const Multiplication<T, Out>& job) {
  const lt::ProductForm form{job.rows,   job.columns,     job.depth,         job.left.stride,     job.right.stride,
                             job.stride, kElementType<T>, kElementType<Out>, job.left.transposed, job.right.transposed,
                             job.tf32};
  lt::ProductData data{job.left.data, job.right.data, job.out, job.addend, job.bias};
  if (job.depth > 0 && lt::try_to_multiply(call, form, data)) return;
  fill(call, job.out, job.rows, job.columns, job.stride, Matrix<Out>{job.addend, job.stride, false}, job.bias);
  data.addend = job.out, data.bias = nullptr;
  if (job.depth == 0 || lt::try_to_multiply(call, form, data)) return;
  fail("cuBLASLt cannot multiply %s on this GPU. Use another type.", describe(kElementType<T>).c_str());
}

// If it `turns`, the transposed product is taken, which swaps the factors.
tf32x3::Product as_tf32x3(const Multiplication<float, float>& job, bool turns) {
  const auto flipped = [](Matrix<float> matrix) { return matrix.transposed = !matrix.transposed, matrix; };
  const auto places = [](int64_t stride, bool transposed) {
    return transposed ? tf32x3::Places::of_matrix(1, stride) : tf32x3::Places::of_matrix(stride, 1);
  };
  const Matrix<float> left = turns ? flipped(job.right) : job.left, right = turns ? flipped(job.left) : job.right;
  const int64_t rows = turns ? job.columns : job.rows;
  return {rows,
          turns ? job.rows : job.columns,
          job.depth,
          left.transposed ? tf32x3::Patches::of_matrix(left.data, job.depth, rows, left.stride)
                          : tf32x3::Patches::of_matrix(left.data, rows, job.depth, left.stride),
          left.transposed,
          right.data,
          places(right.stride, right.transposed),
          {job.out, places(job.stride, turns), job.addend, job.bias, turns}};
}

// The larger factor is best on the left, but only the right may have any stride.
bool try_tf32x3(Cuda& call, const Multiplication<float, float>& job) {
  if (job.tf32) return false;
  for (const bool turns : {job.columns > job.rows, job.columns <= job.rows}) {
    const tf32x3::Product product = as_tf32x3(job, turns);
    if (product.rows >= kLongSide && tf32x3::suits(product)) return tf32x3::multiply(call, product), true;
  }
  return false;
}

// Hopper reads TF32 operands at full speed only along the depth. Turning a small one costs less than that gains.
void turn_small_factor(Cuda& call, Multiplication<float, float>& job) {
  constexpr int64_t kMostElements = 16 << 20;
  const int64_t shorter = lesser(job.rows, job.columns), longer = greater(job.rows, job.columns);
  if (!job.tf32 || 2 * shorter > longer || shorter * job.depth > kMostElements || Cuda::generation() != 9) return;
  if (shorter % 4 || job.depth % 4 || !is_aligned(job.left.data) || !is_aligned(job.right.data)) return;
  if (job.rows == shorter && job.left.transposed) job.left = turned(call, job.left, job.depth, shorter);
  if (job.columns == shorter && !job.right.transposed) job.right = turned(call, job.right, job.depth, shorter);
}

// Multiplies the odd rows, columns or terms by themselves, and leaves the rest in `job`.
template <class T, class Out>
void split_off_odd_ends(Cuda& call, Multiplication<T, Out>& job) {
  const auto end_at = [&](int64_t row, int64_t column, int64_t k) {
    Multiplication<T, Out> end = job;
    end.rows -= row, end.columns -= column, end.depth -= k;
    end.left.data = job.left.at(row, k), end.right.data = job.right.at(k, column);
    end.out += row * job.stride + column;
    if (end.addend) end.addend += row * job.stride + column;
    if (end.bias) end.bias += column;
    multiply_as_it_is(call, end);
  };
  if (job.left.transposed && job.rows % kUnit) end_at(job.rows / kUnit * kUnit, 0, 0), job.rows -= job.rows % kUnit;
  if (job.columns % kUnit) end_at(0, job.columns / kUnit * kUnit, 0), job.columns -= job.columns % kUnit;
  if (!job.left.transposed && job.depth % kUnit) {
    end_at(0, 0, job.depth / kUnit * kUnit);
    job.depth -= job.depth % kUnit, job.addend = job.out, job.bias = nullptr;
  }
}

int64_t in_whole_units(int64_t size) { return ceil_div(size, kUnit) * kUnit; }

template <class T, class Out>
void multiply_large(Cuda& call, Multiplication<T, Out> job) {
  if (job.right.stride % kPackSize<T>) {
    const int64_t rows = job.right.transposed ? job.columns : job.depth, stride = in_whole_units(job.right.stride);
    T* copy = call.scratch<T>(rows * stride);
    fill(call, copy, rows, job.right.stride, stride, {job.right.data, job.right.stride, false});
    job.right = {copy, stride, job.right.transposed};
  }
  const Multiplication<T, Out> given = job;
  if (given.stride % kPackSize<Out>) {
    job.stride = in_whole_units(job.columns);
    job.out = call.scratch<Out>(job.rows * job.stride);
    if (job.addend) {
      fill(call, job.out, job.rows, job.columns, job.stride, {job.addend, given.stride, false});
      job.addend = job.out;
    }
  }
  split_off_odd_ends(call, job);
  if constexpr (std::is_same_v<T, float>) turn_small_factor(call, job);
  multiply_as_it_is(call, job);
  if (job.out != given.out)
    fill(call, given.out, given.rows, given.columns, given.stride, {job.out, job.stride, false});
}

}  // namespace
}  // namespace cuda

template <class T, class Out>
void multiply(Cuda& call, const Multiplication<T, Out>& job) {
  using namespace cuda;
  if (std::max({job.rows, job.depth, job.stride, job.left.stride, job.right.stride}) > INT32_MAX) {
    fail("On CUDA, a matrix needs fewer than 2^31 rows and columns. Use a smaller batch.");
  }
  if (job.stride > job.columns) fill(call, job.out + job.columns, job.rows, job.stride - job.columns, job.stride);
  if constexpr (std::is_same_v<T, float>) {
    if (try_tf32x3(call, job)) return;
  }
  const bool is_large = double(job.rows) * job.columns * job.depth >= kLargeProduct &&
                        std::min({job.rows, job.columns, job.depth}) >= kLongSide;
  const bool uses_tensor_cores = sizeof(T) == 2 || (sizeof(T) == 4 && job.tf32);
  if (is_large && uses_tensor_cores && job.left.stride % kPackSize<T> == 0) return multiply_large(call, job);
  multiply_as_it_is(call, job);
}

static const Registration<Cuda, Linear, LinearGrad, LinearCrossEntropy, LinearCrossEntropyGrad> registration;

}  // namespace ort_ops
