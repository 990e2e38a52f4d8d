// Besides the loops, each device defines `spread_to_maxima`.
#pragma once

#include "plugin/call.h"
#include "primitives/pooling_loops.h"
#include "primitives/segments.h"

namespace ort_ops {

// The mode's attribute. Max is the last one, and only an operator that reads X takes it.
inline SequenceMode sequence_mode(const Attributes& attributes, SequenceMode last) {
  constexpr const char* kNames[] = {"sum", "mean", "sqrt", "first", "last", "max"};
  const std::string name = attributes.text("mode", "sum");
  std::string known;
  for (int mode = 0; mode <= static_cast<int>(last); ++mode) {
    if (name == kNames[mode]) return static_cast<SequenceMode>(mode);
    known += (mode > 0 ? ", " : "") + std::string(kNames[mode]);
  }
  fail("mode is '%s', but must be one of %s.", name.c_str(), known.c_str());
}

struct SequencePool {
  static Signature signature() { return {kPublicDomain, "SequencePool", {{"X"}, {"Offsets", kInt64}}, {{"Out"}}}; }

  explicit SequencePool(const Attributes& attributes)
      : pooling{sequence_mode(attributes, SequenceMode::kMax), attributes.real("pad_value", 0)} {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0);
    const Segments segments = segments_of(x, call.input(1), Device::kIsHost);
    const Shape shape = x.shape_with_rows(segments.count);
    T* out = call.template output<T>(0, shape);
    if (element_count(shape) > 0) pool(call, segments, pooling, x.data<T>(), out);
  }

  SequencePooling pooling;
};

struct SequencePoolGrad {
  static Signature signature() {
    return {kInternalDomain, "SequencePoolGrad", {{"dOut"}, {"Offsets", kInt64}, {"Rows", kInt64 | kOnHost}}, {{"dX"}}};
  }

  explicit SequencePoolGrad(const Attributes& attributes)
      : pooling{sequence_mode(attributes, SequenceMode::kLast), 0} {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0);
    const Segments segments = segments_of(d_out, stated_rows(call.input(2)), call.input(1), Device::kIsHost);
    d_out.require_shape(d_out.shape_with_rows(segments.count), "Out");
    const Shape shape = d_out.shape_with_rows(segments.rows);
    T* dx = call.template output<T>(0, shape);
    if (element_count(shape) > 0) spread_pooled(call, segments, pooling, d_out.data<T>(), dx);
  }

  SequencePooling pooling;
};

struct SequenceMaxGrad {
  static Signature signature() {
    return {kInternalDomain, "SequenceMaxGrad", {{"dOut"}, {"X"}, {"Offsets", kInt64}}, {{"dX"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor d_out = call.input(0), x = call.input(1);
    const Segments segments = segments_of(x, call.input(2), Device::kIsHost);
    d_out.require_shape(x.shape_with_rows(segments.count), "Out");
    T* dx = call.template output<T>(0, x.shape);
    if (x.size() > 0) spread_to_maxima(call, segments, d_out.data<T>(), x.data<T>(), dx);
  }
};

}  // namespace ort_ops
