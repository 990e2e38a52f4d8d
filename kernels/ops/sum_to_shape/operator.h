#pragma once

#include "plugin/call.h"
#include "primitives/broadcasting.h"

namespace ort_ops {

struct SumToShape {
  static Signature signature() {
    return {kInternalDomain, "SumToShape", {{"X"}, {"Shape", kInt64 | kOnHost}}, {{"Out"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), target = call.input(1);
    target.require_rank(1);
    const Shape shape(target.data<int64_t>(), target.data<int64_t>() + target.rows());
    const Shape padded = pad_to_rank_of(x, shape);
    T* out = call.template output<T>(0, shape);
    if (x.size() == 0) return call.fill_zeros(out, element_count(shape));
    if (padded == x.shape) return call.copy(x.data<T>(), x.size(), out);
    sum_to_shape(call, x.shape, padded, Identity{}, out, Outputs<T, 0>{}, Dense<T>{x.data<T>()});
  }

 private:
  static Shape pad_to_rank_of(const Tensor& x, const Shape& shape) {
    bool fits = shape.size() <= x.shape.size();
    Shape padded = shape;
    if (fits) padded.insert(padded.begin(), x.shape.size() - shape.size(), 1);
    for (size_t axis = 0; fits && axis < padded.size(); ++axis)
      fits = padded[axis] == 1 || padded[axis] == x.shape[axis];
    if (!fits) {
      fail("X has shape %s, which Shape, %s, does not broadcast to.", describe(x.shape).c_str(),
           describe(shape).c_str());
    }
    return padded;
  }
};

}  // namespace ort_ops
