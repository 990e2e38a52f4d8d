#pragma once

#include "primitives/channels.h"
#include "primitives/windows.h"

namespace ort_ops {

constexpr int kNoTap = 255;  // in Argmax, for a window with nothing above the lowest number

template <class T>
constexpr Wide<T> kLowest = std::is_same_v<T, Float16>    ? -65504.0
                            : std::is_same_v<T, BFloat16> ? -0x1.FEp127
                            : std::is_same_v<T, float>    ? -0x1.FFFFFEp127
                                                          : -0x1.FFFFFFFFFFFFFp1023;

class PoolWindows {
 public:
  explicit PoolWindows(const Attributes& attributes)
      : spacing_(attributes), kernel_(window_attribute(attributes, "kernel_shape", {1, 1}, 1)) {
    if (kernel_[0] * kernel_[1] > kNoTap) {
      fail("kernel_shape is %s, but may hold only 255 elements. Use MaxPool.", describe(kernel_).c_str());
    }
    for (int side = 0; side < 4; ++side) {
      if (spacing_.pads()[side] >= kernel_[side % 2]) {
        fail("pads is %s, but must be less than kernel_shape.", describe(spacing_.pads()).c_str());
      }
    }
  }

  Windows over(const Shape& image) const { return spacing_.over(image, kernel_[0], kernel_[1]); }

 private:
  WindowSpacing spacing_;
  Shape kernel_;
};

// The last two may be null.
template <class T>
struct Pooled {
  T* y;
  uint8_t* argmax;
  T* chosen;
};

// Each device defines `pool_windows(call, windows, channels, norm, x, pooled)`.
struct MaxPool2d {
  static Signature signature() {
    constexpr unsigned kVector = kWide | kOptional;
    return {kInternalDomain,
            "MaxPool2d",
            {{"X"}, {"Scale", kVector}, {"Bias", kVector}, {"Mean", kVector}, {"Variance", kVector}},
            {{"Y"}, {"Argmax", kUInt8 | kOptional}, {"Chosen", kOptional}}};
  }

  explicit MaxPool2d(const Attributes& attributes) : pool(attributes), options(attributes) {}

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor x = call.input(0);
    x.require_rank(4);
    const Windows windows = pool.over(x.shape);
    const auto norm = options.read<Wide<T>>(call, 1, ChannelRows::of(x));
    const Shape shape = windows.output_shape(x.shape[3]);
    const Pooled<T> pooled{call.template output<T>(0, shape), call.template output<uint8_t>(1, shape),
                           call.template output<T>(2, shape)};
    if (element_count(shape) > 0) pool_windows(call, windows, shape[3], norm, x.data<T>(), pooled);
  }

  PoolWindows pool;
  NormOptions options;
};

// Each pixel gathers from the windows that chose it. With `x`, it adds what comes through the batch's statistics.
template <class T>
struct Unpooling {
  Windows windows;
  const T* dy;
  const uint8_t* argmax;
  const T* x;
  ThroughStatistics<Wide<T>> through;
};

// Each device defines `unpool(call, size, unpooling, d_x)`.
struct MaxPool2dGrad {
  static Signature signature() {
    constexpr unsigned kVector = kWide | kOptional;
    return {kInternalDomain,
            "MaxPool2dGrad",
            {{"dY"},
             {"Argmax", kUInt8},
             {"Shape", kInt64 | kOnHost},
             {"X", kOptional},
             {"Scale", kVector},
             {"Mean", kVector},
             {"Variance", kVector},
             {"dScale", kVector},
             {"dBias", kVector}},
            {{"dX"}}};
  }

  explicit MaxPool2dGrad(const Attributes& attributes) : pool(attributes), epsilon(attributes.real("epsilon", 1e-5f)) {}

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor dy = call.input(0), sizes = call.input(2), x = call.input(3);
    dy.require_rank(4);
    sizes.require_shape({4}, "an image shape");
    const Shape shape(sizes.data<int64_t>(), sizes.data<int64_t>() + 4);
    const Windows windows = pool.over(shape);
    dy.require_shape(windows.output_shape(shape[3]), "the output");
    x.require_shape(shape, "the image");
    const ChannelRows size{windows.pixels(), shape[3]};
    if (x && !(call.input(7) && call.input(8))) fail("X needs dScale and dBias, but one is missing.");

    const auto vector = [&](int index) { return size.vector<A>(call, index); };
    const Normaliser<A> norm{vector(4), nullptr, vector(5), vector(6), epsilon, false};
    const Unpooling<T> unpooling{windows,
                                 dy.data<T>(),
                                 input_like<uint8_t>(call, 1, dy),
                                 x.data<T>(),
                                 {norm, vector(7), vector(8), A(size.rows)}};
    T* d_x = call.template output<T>(0, shape);
    if (element_count(shape) > 0) unpool(call, size, unpooling, d_x);
  }

  PoolWindows pool;
  float epsilon;
};

}  // namespace ort_ops
