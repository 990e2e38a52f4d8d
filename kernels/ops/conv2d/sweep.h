// What the windows of a convolution see of an image, once its padding is written out.
#pragma once

#include <algorithm>

#include "ops/conv2d/operator.h"
#include "primitives/cpu/workers.h"

namespace ort_ops::cpu {

// Places in a tensor, numbered by image, row and column.
struct Grid {
  int64_t images, rows, columns;
  int64_t image_step, row_step, column_step;

  int64_t size() const { return images * rows * columns; }

  // Calls `visit(i, offset)` for the span's places, with i from 0.
  template <class Visit>
  void each(Span span, const Visit& visit) const {
    int64_t column = span.first % columns, row = span.first / columns % rows, image = span.first / columns / rows;
    for (int64_t i = 0; i < span.count; ++i) {
      visit(i, image * image_step + row * row_step + column * column_step);
      if (++column < columns) continue;
      column = 0;
      if (++row == rows) row = 0, ++image;
    }
  }
};

struct Margins {
  int64_t before, after;
};

// A channels-last image with zeros around it: the original if that will do, or else a copy.
template <class A>
struct Padded {
  const A* data;
  int64_t channels, row_step, image_step;

  // The original's channels lie `channel_step` apart.
  Padded(Cpu& call, const A* original, const Grid& pixels, int64_t channels, int64_t channel_step, Margins down,
         Margins across)
      : data(original), channels(channels) {
    const int64_t height = down.before + pixels.rows + down.after,
                  width = across.before + pixels.columns + across.after;
    row_step = width * channels, image_step = height * row_step;
    if (height == pixels.rows && width == pixels.columns && channel_step == 1) return;
    A* copy = call.scratch<A>(element_count({pixels.images, height, width, channels}));
    call.parallel_for(pixels.images * height, row_step, [&](int64_t first, int64_t last) {
      for (int64_t line = first; line < last; ++line) {
        const int64_t row = line % height - down.before;
        A* to = copy + line * row_step;
        const bool is_margin = row < 0 || row >= pixels.rows;
        std::fill_n(to, is_margin ? row_step : across.before * channels, 0);
        if (is_margin) continue;
        std::fill_n(to + row_step - across.after * channels, across.after * channels, 0);
        const A* from = original + line / height * pixels.image_step + row * pixels.row_step;
        to += across.before * channels;
        if (channel_step == 1) std::copy_n(from, pixels.columns * channels, to);
        for (int64_t c = 0; channel_step != 1 && c < channels; ++c) {
          for (int64_t column = 0; column < pixels.columns; ++column)
            to[column * channels + c] = from[c * channel_step + column];
        }
      }
    });
    data = copy;
  }
};

// A matrix with a row for each window, and in it `width` channels of one group for each tap.
template <class A>
struct Sweep {
  const A* source;
  Grid windows;
  std::vector<int64_t> taps;  // offsets from a window's place
  int64_t width;

  int64_t depth() const { return taps.size() * width; }

  // Copies a block of that matrix. Taps that lie side by side move together.
  void gather(int64_t group, Span rows, Span columns, A* block) const {
    for (int64_t done = 0; done < columns.count;) {
      size_t tap = (columns.first + done) / width;
      const int64_t skipped = (columns.first + done) % width;
      const A* from = source + taps[tap] + group * width + skipped;
      int64_t length = width - skipped;
      for (; tap + 1 < taps.size() && taps[tap + 1] == taps[tap] + width; ++tap) length += width;
      length = lesser(length, columns.count - done);
      windows.each(rows, [&](int64_t i, int64_t at) { copy_run(from + at, length, block + i * columns.count + done); });
      done += length;
    }
  }

 private:
  // Runs are often too short to be worth a call.
  static void copy_run(const A* from, int64_t length, A* to) {
    constexpr int kStep = 16 / sizeof(A), kLong = 64;
    if (length < kStep || length >= kLong) return void(memcpy(to, from, length * sizeof(A)));
    for (int64_t i = 0; i + kStep < length; i += kStep) memcpy(to + i, from + i, 16);
    memcpy(to + length - kStep, from + length - kStep, 16);
  }
};

// Where the rows of a product go.
template <class A>
struct Target {
  A* data;
  Grid places;
  int64_t channels, channel_step;

  void write(Span rows, Span columns, const A* block) const {
    places.each(rows, [&](int64_t i, int64_t at) {
      A* to = data + at + columns.first * channel_step;
      if (channel_step == 1) return void(std::copy_n(block + i * columns.count, columns.count, to));
      for (int64_t j = 0; j < columns.count; ++j) to[j * channel_step] = block[i * columns.count + j];
    });
  }
};

inline Grid pixels_of(const Convolution& conv) {
  const auto& [images, down, across] = conv.windows;
  return {images, down.size, across.size, conv.offset(1, 0, 0), conv.offset(0, 1, 0), conv.offset(0, 0, 1)};
}

inline Grid outputs_of(const Convolution& conv) {
  const auto& [images, down, across] = conv.windows;
  const int64_t row_step = int64_t{across.count} * conv.filters;
  return {images, down.count, across.count, down.count * row_step, row_step, conv.filters};
}

template <class A>
Sweep<A> sweep_image(Cpu& call, const Convolution& conv, const A* x) {
  const auto& [images, down, across] = conv.windows;
  const Padded<A> image(call, x, pixels_of(conv), conv.channels, conv.channel_step(), {down.before, down.after},
                        {across.before, across.after});
  const Grid windows{
      images, down.count, across.count, image.image_step, down.stride * image.row_step, across.stride * image.channels};
  Sweep<A> sweep{image.data, windows, {}, conv.group_channels()};
  for (int64_t r = 0; r < down.taps; ++r) {
    for (int64_t s = 0; s < across.taps; ++s)
      sweep.taps.push_back(r * down.dilation * image.row_step + s * across.dilation * image.channels);
  }
  return sweep;
}

}  // namespace ort_ops::cpu
