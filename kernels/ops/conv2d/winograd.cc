// Of the tiles and the weights, the fewer are transformed beforehand. Tasks transform the others as they go.
#include "ops/conv2d/winograd.h"

#include <algorithm>

#include "ops/conv2d/winograd_points.h"
#include "primitives/cpu/gemm.h"

namespace ort_ops::cpu::winograd {
namespace {

constexpr int kFewestChannels = 32, kBlockTiles = 48, kMostParts = 16;

void multiply(ProductSize size, const Points& left, bool transposed, const Points& right, const Points& out,
              bool adds) {
  for (int point = 0; point < kPoints; ++point) {
    float* sums = out.data + point * out.pitch;
    gemm<float>(size, {left.data + point * left.pitch, left.columns, transposed},
                {right.data + point * right.pitch, right.columns}, {sums, out.columns, adds ? sums : nullptr});
  }
}

void convolve_by_tiles(Cpu& call, const Tiled<const float>& from, const Weights& weights, const Tiled<float>& to) {
  const Pieces inputs{from.channels, kLanes}, outputs{to.channels, kBlockChannels};
  const Points filter(call, inputs.total, outputs.total);
  for_tasks<float>(call, inputs.count() * outputs.count(), 0, [&](int64_t task, float*) {
    const Span rows = inputs[task / outputs.count()], columns = outputs[task % outputs.count()];
    weights.transform(rows, columns, filter.from(rows.first, columns.first));
  });
  const bool is_plenty = to.tiles() >= 2 * kBlockTiles * most_workers();
  const Pieces tiles = Pieces::even(to.tiles(), is_plenty ? kBlockTiles : kBlockTiles / 2, 6);
  const int64_t memory = Points::size(tiles.size, inputs.total) + Points::size(tiles.size, outputs.size);
  for_tasks<float>(call, tiles.count(), memory, [&](int64_t task, float* own) {
    const Points image(own, tiles.size, inputs.total), sums(image.end(), tiles.size, outputs.size);
    transform_tiles<ImageToPoints>(from, tiles[task], image);
    for (int64_t i = 0; i < outputs.count(); ++i) {
      multiply({tiles[task].count, outputs[i].count, inputs.total}, image, false, filter.from(0, outputs[i].first),
               sums, false);
      write_tiles(sums, tiles[task], outputs[i], to);
    }
  });
}

void convolve_by_weights(Cpu& call, const Tiled<const float>& from, const Weights& weights, const Tiled<float>& to) {
  const Pieces inputs{from.channels, kBlockChannels}, outputs{to.channels, kBlockChannels / 2};
  const Points image = transform_all_tiles<ImageToPoints>(call, from);
  const int64_t memory = Points::size(inputs.size, outputs.size) + Points::size(to.tiles(), outputs.size);
  for_tasks<float>(call, outputs.count(), memory, [&](int64_t task, float* own) {
    const Points filter(own, inputs.size, outputs.size), sums(filter.end(), to.tiles(), outputs.size);
    for (int64_t i = 0; i < inputs.count(); ++i) {
      weights.transform(inputs[i], outputs[task], filter);
      multiply({to.tiles(), outputs[task].count, inputs[i].count}, image.from(0, inputs[i].first), false, filter, sums,
               i > 0);
    }
    write_tiles(sums, {0, to.tiles()}, outputs[task], to);
  });
}

void convolve_tiled(Cpu& call, const Tiled<const float>& from, const Weights& weights, const Tiled<float>& to) {
  (to.tiles() > to.channels ? convolve_by_tiles : convolve_by_weights)(call, from, weights, to);
}

// The number of parts depends on the shapes alone.
void sum_by_tiles(Cpu& call, const Tiled<const float>& dy, const Tiled<const float>& x, float* d_w) {
  constexpr int kMostTilesInPart = 256 * kBlockTiles;  // so that a float32 sum stays accurate
  const int64_t filters = dy.channels, channels = x.channels, pitch = channels * kTaps * kTaps, size = filters * pitch;
  const Pieces parts =
      Pieces::even(x.tiles(), std::clamp<int64_t>(ceil_div(x.tiles(), kMostParts), kBlockTiles, kMostTilesInPart));
  float* partial = call.scratch<float>(parts.count() * size);
  const int64_t memory =
      Points::size(kBlockChannels, filters) + Points::size(kBlockChannels, channels) + Points::size(filters, channels);
  for_tasks<float>(call, parts.count(), memory, [&](int64_t part, float* own) {
    const Points gradient(own, kBlockChannels, filters), image(gradient.end(), kBlockChannels, channels),
        sums(image.end(), filters, channels);
    const Pieces steps = Pieces::even(parts[part].count, kBlockChannels);
    for (int64_t i = 0; i < steps.count(); ++i) {
      const Span tiles{parts[part].first + steps[i].first, steps[i].count};
      transform_tiles<OutputToPoints>(dy, tiles, gradient);
      transform_tiles<ImageToPoints>(x, tiles, image);
      multiply({filters, channels, tiles.count}, gradient, true, image, sums, i > 0);
    }
    write_weights(sums, {0, filters}, {0, channels}, pitch, partial + part * size);
  });
  call.parallel_for(size, parts.count(), [&](int64_t first, int64_t last) {
    std::copy(partial + first, partial + last, d_w + first);
    for (int64_t part = 1; part < parts.count(); ++part) {
      for (int64_t i = first; i < last; ++i) d_w[i] += partial[part * size + i];
    }
  });
}

void sum_by_weights(Cpu& call, const Tiled<const float>& dy, const Tiled<const float>& x, float* d_w) {
  const Points gradient = transform_all_tiles<OutputToPoints>(call, dy),
               image = transform_all_tiles<ImageToPoints>(call, x);
  const Pieces filters = Pieces::even(dy.channels, 72, 6), channels{x.channels, 2 * kBlockChannels};
  for_tasks<float>(call, filters.count() * channels.count(), Points::size(filters.size, channels.size),
                   [&](int64_t task, float* own) {
                     const Span rows = filters[task % filters.count()], columns = channels[task / filters.count()];
                     const Points sums(own, filters.size, channels.size);
                     multiply({rows.count, columns.count, x.tiles()}, gradient.from(0, rows.first), true,
                              image.from(0, columns.first), sums, false);
                     write_weights(sums, rows, columns, x.channels * kTaps * kTaps, d_w);
                   });
}

// X and Y, under tiles that cover Y.
template <class Float>
Tiled<Float> image_of(const Convolution& conv, Float* x) {
  const auto& [images, down, across] = conv.windows;
  return {x,
          images,
          down.size,
          across.size,
          conv.channels,
          down.before,
          across.before,
          ceil_div(down.count, kTile),
          ceil_div(across.count, kTile)};
}

template <class Float>
Tiled<Float> output_of(const Convolution& conv, Float* y) {
  const auto& [images, down, across] = conv.windows;
  return {y,
          images,
          down.count,
          across.count,
          conv.filters,
          0,
          0,
          ceil_div(down.count, kTile),
          ceil_div(across.count, kTile)};
}

}  // namespace

bool suits(const Convolution& conv) {
  const auto is_plain = [](const Slide& slide) {
    return slide.taps == kTaps && slide.stride == 1 && slide.dilation == 1;
  };
  const auto fits = [](int count) { return count % kLanes == 0 && count >= kFewestChannels && count <= kMostChannels; };
  // The transforms cost about as much again as the products, and the weights' as much as eight more tiles.
  const int64_t products = 2 * (output_of<float>(conv, nullptr).tiles() + 8) * kPoints;
  return is_plain(conv.windows.down) && is_plain(conv.windows.across) && conv.groups == 1 && !conv.channels_first &&
         fits(conv.channels) && fits(conv.filters) && products < conv.windows.count() * kTaps * kTaps;
}

void convolve(Cpu& call, const Convolution& conv, const float* x, const float* w, float* y) {
  convolve_tiled(call, image_of(conv, x), {w, kTaps * kTaps, conv.depth(), 1}, output_of(conv, y));
}

void image_gradient(Cpu& call, const Convolution& conv, const float* dy, const float* w, float* d_x) {
  Convolution reversed = conv;
  std::swap(reversed.channels, reversed.filters);
  for (Slide* slide : {&reversed.windows.down, &reversed.windows.across}) {
    std::swap(slide->size, slide->count);
    slide->before = kTaps - 1 - slide->before;
  }
  convolve_tiled(call, image_of(reversed, dy), {w + kTaps * kTaps - 1, conv.depth(), kTaps * kTaps, -1},
                 output_of(reversed, d_x));
}

void weight_gradient(Cpu& call, const Convolution& conv, const float* dy, const float* x, float* d_w) {
  const bool has_few_weights = conv.filters * conv.channels <= 128 * 128;
  (has_few_weights ? sum_by_tiles : sum_by_weights)(call, output_of(conv, dy), image_of(conv, x), d_w);
}

}  // namespace ort_ops::cpu::winograd
