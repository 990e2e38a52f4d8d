#pragma once

#include <cinttypes>

#include "plugin/call.h"

namespace ort_ops {

// `size` elements, in rows of `width`. Each device defines `copy_all(call, copies)`.
template <class From, class To>
struct RowCopy {
  const From* from;
  To* to;
  int64_t size, width, from_stride, to_stride;
};

struct Narrow {
  static Signature signature() { return {kInternalDomain, "Narrow", {{"Like"}, {"X", kWide}}, {{"Out"}}, true}; }

  template <class T, class Device>
  void run(Device& call) const {
    std::vector<RowCopy<Wide<T>, T>> copies;
    for (size_t index = 0; index < call.repetitions(); ++index) {
      const Tensor x = call.input(2 * index + 1);
      T* out = call.template output<T>(index, x.shape);
      if (out && x.size() > 0) copies.push_back({x.data<Wide<T>>(), out, x.size(), x.size(), 0, 0});
    }
    copy_all(call, copies);
  }
};

struct OuterAxis {
  explicit OuterAxis(const Attributes& attributes) : axis(attributes.integer("axis", -1)) {
    if (axis != 0 && axis != -1) fail("axis is %" PRId64 ", but must be 0 or -1.", axis);
  }

  int64_t& size_along(Shape& shape) const { return axis ? shape.back() : shape.front(); }
  // How many elements of a third lie side by side in the whole.
  int64_t width_of(const Shape& third) const { return axis ? third.back() : element_count(third); }

  int64_t axis;
};

struct JoinThree : OuterAxis {
  using OuterAxis::OuterAxis;

  static Signature signature() {
    return {kInternalDomain, "JoinThree", {{"Like"}, {"A", kWide}, {"B", kWide}, {"C", kWide}}, {{"Out"}}, true};
  }

  template <class T, class Device>
  void run(Device& call) const {
    std::vector<RowCopy<Wide<T>, T>> copies;
    for (size_t index = 0; index < call.repetitions(); ++index) {
      const Tensor first = call.input(4 * index + 1);
      first.require_rank_at_least(1);
      Shape shape = first.shape;
      size_along(shape) = element_count({size_along(shape), 3});
      T* out = call.template output<T>(index, shape);
      const int64_t size = first.size(), width = width_of(first.shape);
      for (int third = 0; third < 3; ++third) {
        const Tensor part = call.input(4 * index + 1 + third);
        part.require_shape_of(first);
        if (out && size > 0)
          copies.push_back({part.data<Wide<T>>(), out + third * width, size, width, width, 3 * width});
      }
    }
    copy_all(call, copies);
  }
};

struct SplitThree : OuterAxis {
  using OuterAxis::OuterAxis;

  static Signature signature() { return {kInternalDomain, "SplitThree", {{"X"}}, {{"A"}, {"B"}, {"C"}}, true}; }

  template <class T, class Device>
  void run(Device& call) const {
    std::vector<RowCopy<T, T>> copies;
    for (size_t index = 0; index < call.repetitions(); ++index) {
      const Tensor x = call.input(index);
      x.require_rank_at_least(1);
      Shape shape = x.shape;
      if (size_along(shape) % 3) {
        fail("X has shape %s, which cannot be cut in three along axis %" PRId64 ".", describe(shape).c_str(), axis);
      }
      size_along(shape) /= 3;
      const int64_t size = element_count(shape), width = width_of(shape);
      for (int third = 0; third < 3; ++third) {
        T* out = call.template output<T>(3 * index + third, shape);
        if (out && size > 0) copies.push_back({x.data<T>() + third * width, out, size, width, 3 * width, width});
      }
    }
    copy_all(call, copies);
  }
};

}  // namespace ort_ops
