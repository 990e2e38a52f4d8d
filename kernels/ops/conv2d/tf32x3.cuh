// True float32 convolutions as 3xTF32 products. All tensors are channels-last, the filter too.
//
// Each of these returns false, having done nothing, for a convolution or a GPU that it does not suit.
#pragma once

#include <numeric>

#include "ops/conv2d/operator.h"
#include "primitives/cuda/tf32x3/product.cuh"

namespace ort_ops::cuda::tf32x3 {

inline bool wants_tf32x3(const Convolution& conv) { return !conv.tf32 && conv.groups == 1; }

inline bool output(Cuda& call, const Convolution& conv, const float* image, const float* filter, float* y) {
  const Product product{conv.windows.count(),
                        conv.filters,
                        conv.depth(),
                        {image, conv.windows, conv.channels, conv.channels},
                        false,
                        filter,
                        Places::of_matrix(1, conv.depth()),
                        {y, Places::of_matrix(conv.filters, 1)}};
  return wants_tf32x3(conv) && suits(product) && (multiply(call, product), true);
}

inline bool filter_gradient(Cuda& call, const Convolution& conv, const float* dy, const float* image, float* filter) {
  const Product product{conv.depth(),
                        conv.filters,
                        conv.windows.count(),
                        {image, conv.windows, conv.channels, conv.channels},
                        true,
                        dy,
                        Places::of_matrix(conv.filters, 1),
                        {filter, Places::of_matrix(1, conv.depth())}};
  return wants_tf32x3(conv) && suits(product) && (multiply(call, product), true);
}

// The positions `start`, `start + stride` and so on along one axis of the image. The same taps reach them all, so their
// gradient is a convolution of dY without a stride.
struct Phase {
  int start, first_tap, tap_step;
  Slide over_dy;
};

// Those that any tap reaches.
inline std::vector<Phase> phases_of(const Slide& slide) {
  const int common = std::gcd(slide.stride, slide.dilation), step = slide.stride / common;
  std::vector<Phase> phases;
  for (int tap = 0; tap < lesser(step, slide.taps); ++tap) {
    const int reach = slide.position(0, tap), start = (reach % slide.stride + int64_t{slide.stride}) % slide.stride;
    if (start >= slide.size) continue;
    const int count = (slide.size - start - 1) / slide.stride + 1, before = (int64_t{reach} - start) / slide.stride;
    const Slide over_dy{slide.count, count, ceil_div(slide.taps - tap, step), 1, -slide.dilation / common, before, 0};
    phases.push_back({start, tap, step, over_dy});
  }
  return phases;
}

inline Product product_of(const Convolution& conv, const Phase& down, const Phase& across, const float* dy,
                          const float* filter, float* image) {
  const Windows windows{conv.windows.images, down.over_dy, across.over_dy};
  const int64_t pixel = conv.channels, filter_row = conv.windows.across.taps * pixel;
  const Places in_filter{windows.across.taps,     conv.filters, down.tap_step * filter_row,
                         across.tap_step * pixel, conv.depth(), 1};
  const Places in_image{windows.down.count,
                        windows.across.count,
                        conv.offset(1, 0, 0),
                        conv.offset(0, conv.windows.down.stride, 0),
                        conv.offset(0, 0, conv.windows.across.stride),
                        1};
  return {windows.count(),
          conv.channels,
          int64_t{windows.taps()} * conv.filters,
          {dy, windows, conv.filters, conv.filters},
          false,
          filter + down.first_tap * filter_row + across.first_tap * pixel,
          in_filter,
          {image + conv.offset(0, down.start, across.start), in_image}};
}

inline bool image_gradient(Cuda& call, const Convolution& conv, const float* dy, const float* filter, float* image) {
  if (!wants_tf32x3(conv)) return false;
  std::vector<Product> products;
  int64_t reached = 0;
  for (const Phase& down : phases_of(conv.windows.down)) {
    for (const Phase& across : phases_of(conv.windows.across)) {
      reached += products.emplace_back(product_of(conv, down, across, dy, filter, image)).rows;
    }
  }
  // The first has the most taps, and the others differ from it in their sizes alone.
  if (products.empty() || !suits(products[0])) return false;
  if (reached < conv.windows.pixels()) call.fill_zeros(image, conv.windows.pixels() * conv.channels);
  for (const Product& product : products) multiply(call, product);
  return true;
}

}  // namespace ort_ops::cuda::tf32x3
