#include "primitives/windows.h"

#include <algorithm>
#include <cinttypes>

namespace ort_ops {
namespace {

constexpr int64_t kLongest = 1 << 28;  // a few such lengths still add up in an int

}  // namespace

Shape window_attribute(const Attributes& attributes, const char* name, const Shape& fallback, int least) {
  const Shape values = attributes.integers(name, fallback);
  const auto fits = [&](int64_t value) { return value >= least && value <= kLongest; };
  if (values.size() != fallback.size() || !std::all_of(values.begin(), values.end(), fits)) {
    fail("%s is %s, but needs %zu entries from %d to 2^28.", name, describe(values).c_str(), fallback.size(), least);
  }
  return values;
}

WindowSpacing::WindowSpacing(const Attributes& attributes)
    : strides_(window_attribute(attributes, "strides", {1, 1}, 1)),
      dilations_(window_attribute(attributes, "dilations", {1, 1}, 1)),
      pads_(window_attribute(attributes, "pads", {0, 0, 0, 0}, 0)) {}

Slide WindowSpacing::slide(int axis, int64_t size, int64_t taps) const {
  if (size < 0 || size > kLongest || taps < 1 || taps > kLongest) {
    fail("The image's size is %" PRId64 " and the kernel's %" PRId64 ", but sizes go from 1 to 2^28.", size, taps);
  }
  const int64_t padded = size + pads_[axis] + pads_[axis + 2], extent = (taps - 1) * dilations_[axis] + 1;
  if (extent > padded) {
    fail("A window spans %" PRId64 ", but the padded image only %" PRId64 ". Use a larger image.", extent, padded);
  }
  const int count = (padded - extent) / strides_[axis] + 1;
  return {int(size),           count, int(taps), int(strides_[axis]), int(dilations_[axis]), int(pads_[axis]),
          int(pads_[axis + 2])};
}

Windows WindowSpacing::over(const Shape& image, int64_t kernel_height, int64_t kernel_width) const {
  const Windows windows{image[0], slide(0, image[1], kernel_height), slide(1, image[2], kernel_width)};
  const auto reach = [](const Slide& s) { return s.before + s.size + s.after; };
  if (image[0] < 0 || element_count({greater(image[0], 1), reach(windows.down), reach(windows.across)}) > INT32_MAX) {
    fail("The images have shape %s, but need fewer than 2^31 pixels. Use a smaller batch.", describe(image).c_str());
  }
  return windows;
}

}  // namespace ort_ops
