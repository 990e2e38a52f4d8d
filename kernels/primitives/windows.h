// Windows that slide over channels-last images, as in convolution and pooling.
#pragma once

#include "plugin/node.h"
#include "primitives/integers.h"

namespace ort_ops {

// Along the height or the width.
struct Slide {
  int size, count;  // of the image, and of the windows
  int taps, stride, dilation, before, after;

  // Outside [0, size) where the tap falls on padding.
  ORT_OPS_HOST_DEVICE int position(int window, int tap) const { return window * stride + tap * dilation - before; }
  ORT_OPS_HOST_DEVICE bool holds(int position) const { return position >= 0 && position < size; }

  // The window whose tap falls on this position, or -1.
  ORT_OPS_HOST_DEVICE int window_at(int position, int tap) const {
    const int start = position + before - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < count ? start / stride : -1;
  }
};

struct Windows {
  int64_t images;
  Slide down, across;

  ORT_OPS_HOST_DEVICE int taps() const { return down.taps * across.taps; }
  ORT_OPS_HOST_DEVICE int64_t pixels() const { return images * down.size * across.size; }
  ORT_OPS_HOST_DEVICE int64_t count() const { return images * down.count * across.count; }
  ORT_OPS_HOST_DEVICE int64_t pixel(int64_t image, int row, int column) const {
    return (image * down.size + row) * across.size + column;
  }
  ORT_OPS_HOST_DEVICE int64_t window(int64_t image, int row, int column) const {
    return (image * down.count + row) * across.count + column;
  }
  Shape output_shape(int64_t channels) const { return {images, down.count, across.count, channels}; }
};

// The attributes `strides`, `dilations` and `pads`.
class WindowSpacing {
 public:
  explicit WindowSpacing(const Attributes& attributes);

  // Over an image [N, H, W, C]. Fails unless a window fits, and pixels and windows can be counted in an int.
  Windows over(const Shape& image, int64_t kernel_height, int64_t kernel_width) const;

  const Shape& pads() const { return pads_; }

 private:
  Slide slide(int axis, int64_t size, int64_t taps) const;

  Shape strides_, dilations_, pads_;
};

// Fails unless the attribute has as many entries as `fallback`, none of them less than `least`.
Shape window_attribute(const Attributes& attributes, const char* name, const Shape& fallback, int least);

}  // namespace ort_ops
