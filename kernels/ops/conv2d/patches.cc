#include "ops/conv2d/patches.h"

#include "ops/conv2d/depthwise_loops.h"
#include "ops/conv2d/sweep.h"
#include "primitives/cpu/gemm.h"

namespace ort_ops::cpu {
namespace {

// Blocks that share the second-level cache with the matrix product's own.
constexpr int kBlockRows = 96, kBlockDepth = 256, kBlockColumns = 256;
// How a weight gradient's sums are split. It must not depend on the machine.
constexpr int kEnoughTasks = 32;

// The weights of these taps as a matrix [taps, inputs, groups, outputs]. Backwards, the filters are the inputs.
template <class A>
const A* arrange_weights(Cpu& call, const Convolution& conv, const A* w, const std::vector<int>& taps, bool backwards) {
  constexpr int kTogether = 16;
  const int64_t inputs = backwards ? conv.group_filters() : conv.group_channels();
  const int64_t outputs = backwards ? conv.group_channels() : conv.group_filters(), columns = conv.groups * outputs;
  const int64_t input_step = backwards ? conv.depth() : conv.windows.taps(),
                output_step = backwards ? conv.windows.taps() : conv.depth();
  A* matrix = call.scratch<A>(taps.size() * inputs * columns);
  const Pieces strips{columns, kTogether};
  call.parallel_for(strips.count(), 4 * kTogether * (inputs * taps.size() + 1), [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const Span strip = strips[index];
      const A* from[kTogether];
      for (int64_t i = 0, column = strip.first; i < strip.count; ++i, ++column) {
        from[i] = w + column / outputs * conv.group_filters() * conv.depth() + column % outputs * output_step;
      }
      for (int64_t input = 0; input < inputs; ++input) {
        for (size_t tap = 0; tap < taps.size(); ++tap) {
          A* to = matrix + (tap * inputs + input) * columns + strip.first;
          for (int i = 0; i < strip.count; ++i) to[i] = from[i][input * input_step + taps[tap]];
        }
      }
    }
  });
  return matrix;
}

template <class A>
void multiply(Cpu& call, const Convolution& conv, const Sweep<A>& sweep, const A* matrix, const Target<A>& target) {
  if (conv.is_depthwise()) return multiply_depthwise(call, sweep, matrix, target);
  const Pieces rows = Pieces::even(sweep.windows.size(), kBlockRows, 6),
               depth = Pieces::even(sweep.depth(), kBlockDepth);
  const int widest = rows.count() * conv.groups >= kEnoughTasks ? kBlockColumns : kBlockColumns / 2;
  const Pieces columns = Pieces::even(target.channels / conv.groups, widest, 16);
  const int64_t strips = conv.groups * columns.count(), patch_size = rows.size * depth.size;
  for_tasks<A>(call, rows.count() * strips, patch_size + rows.size * columns.size, [&](int64_t task, A* patches) {
    const int64_t group = task % strips / columns.count();
    const Span band = rows[task / strips], own = columns[task % columns.count()];
    const Span strip{group * columns.total + own.first, own.count};
    A* block = patches + patch_size;
    if (depth.total == 0) std::fill_n(block, band.count * strip.count, 0);
    for (int64_t k = 0; k < depth.count(); ++k) {
      sweep.gather(group, band, depth[k], patches);
      gemm<A>({band.count, strip.count, depth[k].count}, {patches, depth[k].count},
              {matrix + depth[k].first * target.channels + strip.first, target.channels},
              {block, strip.count, k ? block : nullptr});
    }
    target.write(band, strip, block);
  });
}

// Sums for each part of the windows, as [parts, filters, taps, channels of a group].
template <class A>
void sum_products(Cpu& call, const Convolution& conv, const Sweep<A>& sweep, const A* dy, Pieces parts, Pieces filters,
                  Pieces columns, A* partial) {
  const int64_t strips = columns.count(), blocks = conv.groups * filters.count();
  for_tasks<A>(call, parts.count() * blocks * strips, kBlockDepth * columns.size, [&](int64_t task, A* patches) {
    const int64_t part = task / strips / blocks, block = task / strips % blocks, group = block / filters.count();
    const Span strip = columns[task % strips], band = filters[block % filters.count()];
    const int64_t filter = group * filters.total + band.first;
    A* sums = partial + (part * conv.filters + filter) * conv.depth() + strip.first;
    const Pieces steps = Pieces::even(parts[part].count, kBlockDepth);
    for (int64_t k = 0; k < steps.count(); ++k) {
      const Span rows{parts[part].first + steps[k].first, steps[k].count};
      sweep.gather(group, rows, strip, patches);
      gemm<A>({band.count, strip.count, rows.count}, {dy + rows.first * conv.filters + filter, conv.filters, true},
              {patches, strip.count}, {sums, conv.depth(), k ? sums : nullptr});
    }
  });
}

// Whether the image is its own matrix of patches.
bool is_pointwise(const Convolution& conv) {
  const auto is_plain = [](const Slide& s) { return s.taps == 1 && s.stride == 1 && s.before == 0 && s.after == 0; };
  return conv.groups == 1 && !conv.channels_first && is_plain(conv.windows.down) && is_plain(conv.windows.across);
}

// How far before the first window and after the last one a pixel looks for windows that see it.
Margins margins_of(const Slide& slide) {
  return {greater(ceil_div((slide.taps - 1) * slide.dilation - slide.before, slide.stride), 0),
          greater((slide.size - 1 + slide.before) / slide.stride - (slide.count - 1), 0)};
}

}  // namespace

template <class A>
void convolve_patches(Cpu& call, const Convolution& conv, const A* x, const A* w, A* y) {
  if (is_pointwise(conv)) {
    const ProductSize size{conv.windows.count(), conv.filters, conv.channels};
    return gemm<A>(call, size, {x, conv.channels}, {w, conv.channels, true}, {y, conv.filters});
  }
  std::vector<int> taps(conv.windows.taps());
  for (size_t tap = 0; tap < taps.size(); ++tap) taps[tap] = tap;
  multiply(call, conv, sweep_image(call, conv, x), arrange_weights(call, conv, w, taps, false),
           {y, outputs_of(conv), conv.filters, 1});
}

// Pixels that lie whole strides apart are seen by the same taps, so each such set is a convolution of dY with no
// stride.
template <class A>
void image_gradient_by_patches(Cpu& call, const Convolution& conv, const A* dy, const A* w, A* d_x) {
  const auto& [images, down, across] = conv.windows;
  if (is_pointwise(conv)) {
    const ProductSize size{conv.windows.count(), conv.channels, conv.filters};
    return gemm<A>(call, size, {dy, conv.filters}, {w, conv.channels}, {d_x, conv.channels});
  }
  const Margins above = margins_of(down), beside = margins_of(across);
  const Padded<A> from(call, dy, outputs_of(conv), conv.filters, 1, above, beside);
  const Grid pixels = pixels_of(conv);
  for (int row = 0; row < lesser(down.stride, down.size); ++row) {
    for (int column = 0; column < lesser(across.stride, across.size); ++column) {
      const int rows = ceil_div(down.size - row, down.stride), columns = ceil_div(across.size - column, across.stride);
      Sweep<A> sweep{
          from.data, {images, rows, columns, from.image_step, from.row_step, from.channels}, {}, conv.group_filters()};
      std::vector<int> taps;
      for (int tap = conv.windows.taps() - 1; tap >= 0; --tap) {
        const int top = row - down.position(0, tap / across.taps),
                  left = column - across.position(0, tap % across.taps);
        if (top % down.stride || left % across.stride) continue;
        taps.push_back(tap);
        sweep.taps.push_back((above.before + top / down.stride) * from.row_step +
                             (beside.before + left / across.stride) * from.channels);
      }
      const Grid places{
          images, rows, columns, pixels.image_step, pixels.row_step * down.stride, pixels.column_step * across.stride};
      multiply(call, conv, sweep, arrange_weights(call, conv, w, taps, true),
               {d_x + conv.offset(0, row, column), places, conv.channels, conv.channel_step()});
    }
  }
}

template <class A>
void weight_gradient_by_patches(Cpu& call, const Convolution& conv, const A* dy, const A* x, A* d_w) {
  constexpr int kMostBlocksInPart = 256;  // so that a float32 sum stays accurate
  const Sweep<A> sweep = sweep_image(call, conv, x);
  const Pieces filters = Pieces::even(conv.group_filters(), 2 * kBlockRows, 6),
               columns = Pieces::even(conv.depth(), kBlockColumns * 3 / 4, 16);
  const int64_t tasks = conv.is_depthwise() ? 1 : conv.groups * filters.count() * columns.count(),
                windows = conv.windows.count();
  const int64_t share = std::clamp<int64_t>(ceil_div(windows, ceil_div(kEnoughTasks, tasks)), 2 * kBlockDepth,
                                            kMostBlocksInPart * kBlockDepth);
  const Pieces parts = Pieces::even(windows, share);
  const int64_t depth = conv.depth(), size = conv.filters * depth;
  A* partial = call.scratch<A>(element_count({parts.count(), size}));
  if (conv.is_depthwise()) {
    sum_depthwise(call, sweep, dy, conv.channels, parts, partial);
  } else {
    sum_products(call, conv, sweep, dy, parts, filters, columns, partial);
  }
  call.parallel_for(conv.filters, depth * (parts.count() + 4), [&](int64_t first, int64_t last) {
    const int64_t taps = conv.windows.taps(), channels = conv.group_channels();
    for (int64_t filter = first; filter < last; ++filter) {
      A* sums = partial + filter * depth;
      for (int64_t part = 1; part < parts.count(); ++part) {
        for (int64_t i = 0; i < depth; ++i) sums[i] += sums[part * size + i];
      }
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t c = 0; c < channels; ++c) d_w[filter * depth + c * taps + tap] = sums[tap * channels + c];
      }
    }
  });
}

#define INSTANTIATE(A)                                                                       \
  template void convolve_patches(Cpu&, const Convolution&, const A*, const A*, A*);          \
  template void image_gradient_by_patches(Cpu&, const Convolution&, const A*, const A*, A*); \
  template void weight_gradient_by_patches(Cpu&, const Convolution&, const A*, const A*, A*);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace ort_ops::cpu
