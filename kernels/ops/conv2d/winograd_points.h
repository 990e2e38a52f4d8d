// Carries images and weights to the 36 points of Winograd's method, and back.
#pragma once

#include "ops/conv2d/winograd_transforms.h"
#include "primitives/cpu/isa.h"
#include "primitives/cpu/workers.h"

namespace ort_ops::cpu::winograd {

constexpr int kMostChannels = 4096, kBlockChannels = 64;

// A matrix for each point. They lie an odd number of cache lines apart, or they would evict one another.
struct Points {
  float* data;
  int64_t columns, pitch;

  static int64_t size(int64_t rows, int64_t columns) { return kPoints * (ceil_div(rows * columns, 32) * 32 + 16); }
  Points(float* data, int64_t rows, int64_t columns)
      : data(data), columns(columns), pitch(size(rows, columns) / kPoints) {}
  Points(Cpu& call, int64_t rows, int64_t columns)
      : Points(aligned_scratch<float>(call, size(rows, columns)), rows, columns) {}

  float* end() const { return data + kPoints * pitch; }
  Points from(int64_t row, int64_t column) const {
    Points part = *this;
    return part.data += row * columns + column, part;
  }
  auto entry(int64_t row, int64_t column) const {
    return [first = from(row, column).data, pitch = pitch](int point) { return first + point * pitch; };
  }
};

// Images under a grid of tiles that starts `above` and `beside` them.
template <class Float>
struct Tiled {
  Float* data;
  int64_t images, height, width, channels, above, beside, down, across;

  int64_t tiles() const { return images * down * across; }

  // The pixels of a tile's square, and `outside` for those that are off the image.
  template <int kSize>
  void locate(int64_t tile, Float* outside, Float* (&pixels)[kSize * kSize]) const {
    const int64_t image = tile / across / down, top = tile / across % down * kTile - above,
                  left = tile % across * kTile - beside;
    for (int i = 0; i < kSize * kSize; ++i) {
      const int64_t row = top + i / kSize, column = left + i % kSize;
      const bool inside = row >= 0 && row < height && column >= 0 && column < width;
      pixels[i] = inside ? data + ((image * height + row) * width + column) * channels : outside;
    }
  }
};

template <class Transform>
void transform_tiles(const Tiled<const float>& image, Span tiles, const Points points) {
  static float zeros[kMostChannels];
  vectorized([&] {
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const float* pixels[Transform::kIn * Transform::kIn];
      image.locate<Transform::kIn>(tiles.first + tile, zeros, pixels);
      for (int64_t c = 0; c < points.columns; c += kLanes)
        transform_square<Transform>([&](int i) { return pixels[i] + c; }, points.entry(tile, c));
    }
  });
}

template <class Transform>
Points transform_all_tiles(Cpu& call, const Tiled<const float>& image) {
  const Points points(call, image.tiles(), image.channels);
  call.parallel_for(image.tiles(), kPoints * image.channels, [&](int64_t first, int64_t last) {
    transform_tiles<Transform>(image, {first, last - first}, points.from(first, 0));
  });
  return points;
}

inline void write_tiles(const Points points, Span tiles, Span channels, const Tiled<float>& image) {
  vectorized([&] {
    float unused[kMostChannels], *pixels[kTile * kTile];
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      image.locate<kTile>(tiles.first + tile, unused, pixels);
      for (int64_t c = 0; c < channels.count; c += kLanes) {
        transform_square<PointsToOutput>(points.entry(tile, c), [&](int i) { return pixels[i] + channels.first + c; });
      }
    }
  });
}

// W as a matrix [inputs, outputs] of 3 x 3 squares. Backwards, the filters are the inputs, and the squares are turned.
struct Weights {
  const float* first_tap;
  int64_t input_step, output_step, tap_step;

  void transform(Span inputs, Span outputs, const Points points) const {
    constexpr int kSquare = kTaps * kTaps;
    vectorized([&] {
      float taps[kBlockChannels / kLanes][kSquare][kLanes];
      for (int64_t input = 0; input < inputs.count; ++input) {
        // All are stored before any is loaded, since a load cannot be served by several stores.
        for (int64_t i = 0; i < outputs.count; ++i) {
          const float* from = first_tap + (inputs.first + input) * input_step + (outputs.first + i) * output_step;
#pragma GCC unroll 9
          for (int tap = 0; tap < kSquare; ++tap) taps[i / kLanes][tap][i % kLanes] = from[tap * tap_step];
        }
        for (int64_t i = 0; i < outputs.count; i += kLanes) {
          transform_square<WeightsToPoints>([&](int tap) { return taps[i / kLanes][tap]; }, points.entry(input, i));
        }
      }
    });
  }
};

// Writes a block of dW, whose filters lie `pitch` apart.
inline void write_weights(const Points points, Span filters, Span channels, int64_t pitch, float* d_w) {
  constexpr int kSquare = kTaps * kTaps;
  vectorized([&] {
    for (int64_t filter = 0; filter < filters.count; ++filter) {
      for (int64_t c = 0; c < channels.count; c += kLanes) {
        float taps[kSquare][kLanes], *to = d_w + (filters.first + filter) * pitch + (channels.first + c) * kSquare;
        transform_square<PointsToWeights>(points.entry(filter, c), [&](int tap) { return taps[tap]; });
        for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 9
          for (int tap = 0; tap < kSquare; ++tap) to[lane * kSquare + tap] = taps[tap][lane];
        }
      }
    }
  });
}

}  // namespace ort_ops::cpu::winograd
