#pragma once

#include <algorithm>
#include <cinttypes>

#include "plugin/call.h"
#include "primitives/windows.h"

namespace ort_ops {

// X [N, H, W, channels] with W [filters, channels / groups, kernel height, kernel width].
struct Convolution {
  Windows windows;
  int channels, filters, groups;
  bool channels_first;  // whether X and dX are [N, channels, H, W] instead
  bool tf32;

  ORT_OPS_HOST_DEVICE int group_channels() const { return channels / groups; }
  ORT_OPS_HOST_DEVICE int group_filters() const { return filters / groups; }
  bool is_depthwise() const { return groups > 1 && groups == channels && groups == filters; }
  // The terms of one output.
  ORT_OPS_HOST_DEVICE int64_t depth() const { return int64_t{windows.taps()} * group_channels(); }

  // Where a pixel's first channel lies in X, and how far on the next.
  ORT_OPS_HOST_DEVICE int64_t offset(int64_t image, int row, int column) const {
    return channels_first ? windows.pixel(image * channels, row, column) : windows.pixel(image, row, column) * channels;
  }
  ORT_OPS_HOST_DEVICE int64_t channel_step() const { return channels_first ? windows.pixel(1, 0, 0) : 1; }
};

class ConvolutionOptions {
 public:
  explicit ConvolutionOptions(const Attributes& attributes)
      : spacing_(attributes),
        groups_(attributes.integer("group", 1)),
        channels_first_(attributes.integer("channels_first", 0)),
        tf32_(attributes.integer("tf32", 0)) {}

  Convolution of(const Tensor& x, const Tensor& w) const {
    x.require_rank(4);
    w.require_rank(4);
    const Shape image = channels_first_ ? Shape{x.shape[0], x.shape[2], x.shape[3], x.shape[1]} : x.shape;
    const int64_t channels = image[3], filters = w.shape[0];
    if (groups_ < 1 || channels % groups_ || filters % groups_ || w.shape[1] != channels / groups_) {
      fail("W has shape %s, which does not fit %" PRId64 " channels with group %" PRId64 ".", describe(w.shape).c_str(),
           channels, groups_);
    }
    if (greater(greater(w.size(), groups_), greater(channels, filters)) > INT32_MAX) {
      fail("W has shape %s, but needs fewer than 2^31 elements.", describe(w.shape).c_str());
    }
    return {spacing_.over(image, w.shape[2], w.shape[3]),
            int(channels),
            int(filters),
            int(groups_),
            channels_first_,
            tf32_};
  }

 private:
  WindowSpacing spacing_;
  int64_t groups_;
  bool channels_first_, tf32_;
};

// Each device defines `convolve(call, conv, x, w, y)`.
struct Conv2d {
  static Signature signature() { return {kInternalDomain, "Conv2d", {{"X"}, {"W", kWide}}, {{"Y"}}}; }

  explicit Conv2d(const Attributes& attributes) : options(attributes) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0), w = call.input(1);
    const Convolution conv = options.of(x, w);
    const Shape shape = conv.windows.output_shape(conv.filters);
    T* y = call.template output<T>(0, shape);
    if (x.size() == 0 || w.size() == 0) return call.fill_zeros(y, element_count(shape));
    convolve(call, conv, x.data<T>(), w.data<Wide<T>>(), y);
  }

  ConvolutionOptions options;
};

// Each device defines `convolve_backward(call, conv, dy, x, w, d_x, d_w)`, where either output may be null.
struct Conv2dGrad {
  static Signature signature() {
    return {
        kInternalDomain, "Conv2dGrad", {{"dY"}, {"X"}, {"W", kWide}}, {{"dX", kOptional}, {"dW", kWide | kOptional}}};
  }

  explicit Conv2dGrad(const Attributes& attributes) : options(attributes) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor dy = call.input(0), x = call.input(1), w = call.input(2);
    const Convolution conv = options.of(x, w);
    dy.require_shape(conv.windows.output_shape(conv.filters), "the output");
    T* d_x = call.template output<T>(0, x.shape);
    Wide<T>* d_w = call.template output<Wide<T>>(1, w.shape);
    if (x.size() > 0 && w.size() > 0) {
      return convolve_backward(call, conv, dy.data<T>(), x.data<T>(), w.data<Wide<T>>(), d_x, d_w);
    }
    if (d_x) call.fill_zeros(d_x, x.size());
    if (d_w) call.fill_zeros(d_w, w.size());
  }

  ConvolutionOptions options;
};

// Conv2dGrad's dX, for an image of which only the shape is given.
struct Conv2dTransposed {
  static Signature signature() {
    return {kInternalDomain, "Conv2dTransposed", {{"Y"}, {"W", kWide}, {"Shape", kInt64 | kOnHost}}, {{"X"}}};
  }

  explicit Conv2dTransposed(const Attributes& attributes) : options(attributes) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor y = call.input(0), w = call.input(1), sizes = call.input(2);
    sizes.require_shape({4}, "an image shape");
    const Tensor x{"X", y.type, Shape(sizes.data<int64_t>(), sizes.data<int64_t>() + 4)};
    if (*std::min_element(x.shape.begin(), x.shape.end()) < 0)
      fail("Shape is %s, but no size may be negative.", describe(x.shape).c_str());
    const Convolution conv = options.of(x, w);
    y.require_shape(conv.windows.output_shape(conv.filters), "the output");
    T* image = call.template output<T>(0, x.shape);
    if (x.size() == 0 || w.size() == 0) return call.fill_zeros(image, x.size());
    convolve_backward(call, conv, y.data<T>(), static_cast<const T*>(nullptr), w.data<Wide<T>>(), image,
                      static_cast<Wide<T>*>(nullptr));
  }

  ConvolutionOptions options;
};

}  // namespace ort_ops
