// Restates a convolution in a form that fast code takes: channels-last, evenly padded, and with enough channels.
#pragma once

#include "ops/conv2d/operator.h"

namespace ort_ops {

// The image is copied with its padding, and each block of `down` by `across` pixels becomes one pixel. Its channels are
// [down, across, channels], then zeros. With blocks of the strides' size, the folded convolution has no stride.
struct Folding {
  Convolution original, folded;
  int down = 1, across = 1;
  bool copies_image = false;

  // With few channels, blocks are formed, and the channels are made a multiple of `multiple`.
  Folding(const Convolution& conv, int multiple) : original(conv), folded(conv) {
    constexpr int kFewChannels = 4, kMostFoldedChannels = 1024;
    Slide &rows = folded.windows.down, &columns = folded.windows.across;
    const bool is_thin = conv.groups == 1 && conv.channels <= kFewChannels;
    copies_image = is_thin || conv.channels_first || rows.before != rows.after || columns.before != columns.after;
    if (!copies_image) return;
    if (is_thin && int64_t{block_size(rows)} * block_size(columns) * conv.channels <= kMostFoldedChannels) {
      down = block_size(rows), across = block_size(columns);
    }
    fold(rows, down), fold(columns, across);
    folded.channels_first = false;
    if (is_thin) folded.channels = ceil_div(down * across * conv.channels, multiple) * multiple;
  }

  // Where one of the original's weights lies in a filter [taps, channels] of the folded convolution.
  __device__ int64_t weight_place(int channel, int original_tap) const {
    const int r = original_tap / original.windows.across.taps, s = original_tap % original.windows.across.taps;
    const int64_t tap = r / down * folded.windows.across.taps + s / across;
    return tap * folded.group_channels() + (r % down * across + s % across) * original.group_channels() + channel;
  }

 private:
  static int block_size(const Slide& slide) {
    return slide.dilation == 1 && slide.taps >= slide.stride ? slide.stride : 1;
  }

  static void fold(Slide& slide, int block) {
    slide.taps = ceil_div(slide.taps, block), slide.stride /= block, slide.before = slide.after = 0;
    slide.size = (slide.count - 1) * slide.stride + (slide.taps - 1) * slide.dilation + 1;
  }
};

}  // namespace ort_ops
