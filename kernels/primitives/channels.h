// The operands of operators that normalise each channel.
#pragma once

#include "plugin/call.h"
#include "primitives/channel_norm.h"

namespace ort_ops {

// A tensor whose last axis holds the channels.
struct ChannelRows {
  int64_t rows, channels;

  static ChannelRows of(const Tensor& x) {
    x.require_rank_at_least(1);
    return {element_count(Shape(x.shape.begin(), x.shape.end() - 1)), x.shape.back()};
  }

  // An input with an entry for each channel; null if it is omitted.
  template <class A>
  const A* vector(const Call& call, size_t index) const {
    const Tensor tensor = call.input(index);
    tensor.require_shape({channels}, "a pixel");
    return tensor.data<A>();
  }
};

// An input of the shape of `like`; null if it is omitted.
template <class T>
const T* input_like(const Call& call, size_t index, const Tensor& like) {
  const Tensor tensor = call.input(index);
  tensor.require_shape_of(like);
  return tensor.data<T>();
}

// The attributes `epsilon` and `relu`.
struct NormOptions {
  explicit NormOptions(const Attributes& attributes)
      : epsilon(attributes.real("epsilon", 1e-5f)), relu(attributes.integer("relu", 0)) {}

  // From the inputs Scale, Bias, Mean and Variance, of which the first has this index.
  template <class A>
  Normaliser<A> read(const Call& call, size_t first, const ChannelRows& size) const {
    const auto vector = [&](int index) { return size.vector<A>(call, first + index); };
    return {vector(0), vector(1), vector(2), vector(3), epsilon, relu};
  }

  float epsilon;
  bool relu;
};

}  // namespace ort_ops
