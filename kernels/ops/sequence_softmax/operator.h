// Each device defines `segment_softmax` and `segment_softmax_gradient`.
#pragma once

#include "plugin/call.h"
#include "primitives/segments.h"

namespace ort_ops {

struct SequenceSoftmax {
  static Signature signature() { return {kPublicDomain, "SequenceSoftmax", {{"X"}, {"Offsets", kInt64}}, {{"Out"}}}; }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0);
    const Segments segments = segments_of(x, call.input(1), Device::kIsHost);
    T* out = call.template output<T>(0, x.shape);
    if (x.size() > 0) segment_softmax(call, segments, x.data<T>(), out);
  }
};

struct SequenceSoftmaxGrad {
  static Signature signature() {
    return {kInternalDomain, "SequenceSoftmaxGrad", {{"dOut"}, {"Out"}, {"Offsets", kInt64}}, {{"dX"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0), out = call.input(1);
    const Segments segments = segments_of(out, call.input(2), Device::kIsHost);
    d_out.require_shape_of(out);
    T* dx = call.template output<T>(0, out.shape);
    if (out.size() > 0) segment_softmax_gradient(call, segments, d_out.data<T>(), out.data<T>(), dx);
  }
};

}  // namespace ort_ops
