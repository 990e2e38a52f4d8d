#pragma once

#include <cinttypes>

#include "plugin/call.h"
#include "primitives/operands.h"
#include "primitives/scatter.h"

namespace ort_ops {

// Stored rows are `stride` elements apart. If `transposed`, those are the matrix's columns.
template <class T>
struct Matrix {
  const T* data;
  int64_t stride;
  bool transposed;

  ORT_OPS_HOST_DEVICE const T* at(int64_t row, int64_t column) const {
    return data + (transposed ? column * stride + row : row * stride + column);
  }
};

// Each device defines `multiply(call, multiplication)`, for an `out` that is not empty.
template <class T, class Out>
struct Multiplication {
  int64_t rows, columns, depth;
  Matrix<T> left, right;
  Out* out;
  int64_t stride;     // of `out`, whose rows end in zeros if it is more than `columns`
  const Out* addend;  // with the same stride
  const Out* bias;
  bool tf32;
};

struct LinearAttributes {
  explicit LinearAttributes(const Attributes& attributes)
      : transposed(attributes.integer("transposed", 0)),
        tf32(attributes.integer("tf32", 0)),
        skipped(attributes.integer("skipped", 0)),
        padding(attributes.integer("padding", 0)) {
    if (skipped < 0 || padding < 0) {
      fail("skipped is %" PRId64 " and padding is %" PRId64 ", but neither may be negative.", skipped, padding);
    }
    if (greater(skipped, padding) > INT32_MAX) fail("skipped and padding must be less than 2^31.");
  }

  static Shape leading_axes(const Tensor& tensor) { return {tensor.shape.begin(), tensor.shape.end() - 1}; }

  bool transposed, tf32;
  int64_t skipped, padding;
};

struct Linear : LinearAttributes {
  using LinearAttributes::LinearAttributes;

  static Signature signature() {
    return {kInternalDomain, "Linear", {{"X"}, {"Weight"}, {"Bias", kOptional}, {"Addend", kOptional}}, {{"Y"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), weight = call.input(1), bias = call.input(2), addend = call.input(3);
    x.require_rank_at_least(1);
    weight.require_rank(2);
    const int64_t depth = weight.shape[transposed], columns = weight.shape[!transposed];
    if (x.shape.back() - skipped != depth) {
      fail("X has %" PRId64 " columns, but Weight, %s, needs %" PRId64 ".", x.shape.back(),
           describe(weight.shape).c_str(), depth + skipped);
    }
    bias.require_shape({columns}, "a row");
    if (addend && padding) fail("Addend and padding cannot be combined.");
    Shape shape = leading_axes(x);
    const int64_t rows = element_count(shape);
    shape.push_back(columns + padding);
    addend.require_shape(shape, "Y");

    T* y = call.template output<T>(0, shape);
    if (rows == 0 || columns == 0) return call.fill_zeros(y, element_count(shape));
    const Matrix<T> left{x.data<T>(), x.shape.back(), false}, right{weight.data<T>(), weight.shape[1], transposed};
    multiply(call, Multiplication<T, T>{rows, columns, depth, left, right, y, columns + padding, addend.data<T>(),
                                        bias.data<T>(), tf32});
  }
};

struct LinearGrad : LinearAttributes {
  using LinearAttributes::LinearAttributes;

  static Signature signature() {
    return {kInternalDomain,
            "LinearGrad",
            {{"dY"}, {"X"}, {"Addend", kOptional | kWide}, {"Indices", kOptional | kInt64}},
            {{"dWeight", kOptional | kWide}, {"dBias", kOptional | kWide}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor dy = call.input(0), x = call.input(1), addend = call.input(2), indices = call.input(3);
    const int64_t columns = columns_read(dy, padding), depth = columns_read(x, skipped);
    if (leading_axes(x) != leading_axes(dy)) {
      fail("X has shape %s, but needs the rows of dY, %s.", describe(x.shape).c_str(), describe(dy.shape).c_str());
    }
    const int64_t rows = element_count(leading_axes(x));
    const Shape shape = transposed ? Shape{columns, depth} : Shape{depth, columns};
    check_addend(addend, indices, shape);
    if (indices && Device::kIsHost) check_indices(indices.data<int64_t>(), indices.rows(), shape[0]);

    if (A* d_bias = call.template output<A>(1, {columns}); d_bias && columns > 0) {
      sum_rows(call, dy.data<T>(), rows, columns, d_bias);
    }
    A* d_weight = call.template output<A>(0, shape);
    if (!d_weight || element_count(shape) == 0) return;
    const Tensor &left = transposed ? dy : x, &right = transposed ? x : dy;
    multiply(call, Multiplication<T, A>{shape[0], shape[1], rows, Matrix<T>{left.data<T>(), left.shape.back(), true},
                                        Matrix<T>{right.data<T>(), right.shape.back(), false}, d_weight, shape[1],
                                        indices ? nullptr : addend.data<A>(), nullptr, tf32});
    if (indices && indices.rows() > 0) {
      add_to_rows(call, Scatter{indices.data<int64_t>(), indices.rows(), shape[0], shape[1]}, addend.data<A>(),
                  d_weight);
    }
  }

 private:
  static int64_t columns_read(const Tensor& tensor, int64_t unread) {
    tensor.require_rank_at_least(1);
    if (tensor.shape.back() < unread) {
      fail("%s has %" PRId64 " columns, so %" PRId64 " cannot be left out.", tensor.name, tensor.shape.back(), unread);
    }
    return tensor.shape.back() - unread;
  }

  static void check_addend(const Tensor& addend, const Tensor& indices, const Shape& shape) {
    if (!indices) return addend.require_shape(shape, "dWeight");
    if (!addend) fail("Indices needs an Addend.");
    indices.require_rank(1);
    addend.require_shape({indices.rows(), shape[1]}, "the indexed part");
  }

  template <class T, class Device>
  void sum_rows(Device& call, const T* dy, int64_t rows, int64_t columns, Wide<T>* out) const {
    if (rows == 0) return call.fill_zeros(out, columns);
    Wide<T>* sums = padding ? call.template scratch<Wide<T>>(columns + padding) : out;
    sum(call, Layout{1, rows, columns + padding, 1}, Identity{}, Sums<T>{nullptr, sums}, Outputs<T, 0>{}, Dense<T>{dy});
    if (padding) call.copy(sums, columns, out);
  }
};

}  // namespace ort_ops
