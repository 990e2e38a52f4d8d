#include <algorithm>

#include "ops/max_pool/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/channel_strips.h"

namespace ort_ops {

using namespace cpu;

namespace {

// A place in images of this height and width.
struct Cursor {
  int64_t image;
  int row, column, height, width;

  Cursor(int64_t index, int height, int width)
      : image(index / width / height),
        row(index / width % height),
        column(index % width),
        height(height),
        width(width) {}

  void advance() {
    if (++column < width) return;
    column = 0;
    if (++row == height) row = 0, ++image;
  }
};

// For each position [size, taps], the window that sees it with that tap, or -1.
const int* windows_by_position(Cpu& call, const Slide& slide) {
  return per_channel(call, int64_t{slide.size} * slide.taps,
                     [&](int64_t i) { return slide.window_at(i / slide.taps, i % slide.taps); });
}

template <class A>
void pool_strips(Cpu& call, const Windows& windows, int64_t channels, const Normaliser<A>& norm, const A* x, A lowest,
                 const Pooled<A>& pooled) {
  const Affines<A> affine(call, channels, norm);
  const Slide down = windows.down, across = windows.across;
  const A floor = norm.relu ? 0 : lowest;
  for_patches(call, {windows.count(), channels}, [&](const Patch patch) {
    run_strips<A>([=] {
      Strip<A> best, chosen, taps;
      const int width = patch.width;
      Cursor place(patch.begin, down.count, across.count);
      for (int64_t window = patch.begin; window < patch.end; ++window, place.advance()) {
        for (int i = 0; i < width; ++i) best[i] = lowest, chosen[i] = 0, taps[i] = kNoTap;
        for (int r = 0; r < down.taps; ++r) {
          for (int s = 0; s < across.taps; ++s) {
            const int row = down.position(place.row, r), column = across.position(place.column, s);
            if (!down.holds(row) || !across.holds(column)) continue;
            const A* seen = read_strip(x, windows.pixel(place.image, row, column) * channels + patch.channel);
            const A tap = r * across.taps + s;
#pragma GCC ivdep
            for (int i = 0; i < width; ++i) {
              const A own = seen[i], value = affine(patch.channel + i, own), so_far = best[i];
              const A next_chosen = value > so_far ? own : chosen[i], next_tap = value > so_far ? tap : taps[i];
              best[i] = greater(so_far, value), chosen[i] = next_chosen, taps[i] = next_tap;
            }
          }
        }
        const int64_t at = window * channels + patch.channel;
        write_strip(pooled.y + at, width, [&](int i) { return taps[i] == kNoTap ? best[i] : greater(best[i], floor); });
        if (pooled.chosen) write_strip(pooled.chosen + at, width, [&](int i) { return chosen[i]; });
        if (pooled.argmax) std::transform(taps, taps + width, pooled.argmax + at, [](A tap) { return int(tap); });
      }
    });
  });
}

template <class A>
void unpool_strips(Cpu& call, ChannelRows size, const Unpooling<A>& from, A* d_x) {
  const Slide down = from.windows.down, across = from.windows.across;
  const int *tops = windows_by_position(call, down), *lefts = windows_by_position(call, across);
  const A* mean = per_channel(call, size.channels, [&](int64_t c) { return from.x ? from.through.norm.mean(c) : 0; });
  const A* slope = per_channel(call, size.channels, [&](int64_t c) { return from.x ? from.through.slope(c) : 0; });
  const A* offset = per_channel(call, size.channels, [&](int64_t c) { return from.x ? from.through.offset(c) : 0; });
  for_patches(call, size, [&](const Patch patch) {
    run_strips<A>([=] {
      Strip<A> sums;
      const int width = patch.width;
      Cursor place(patch.begin, down.size, across.size);
      for (int64_t pixel = patch.begin; pixel < patch.end; ++pixel, place.advance()) {
        const int64_t at = pixel * size.channels + patch.channel, c = patch.channel;
        const A* x = read_strip(from.x, at);
        write_strip(sums, width, [&](int i) { return normalised(x[i], mean[c + i], slope[c + i], offset[c + i]); });
        for (int r = 0; r < down.taps; ++r) {
          const int top = tops[int64_t{place.row} * down.taps + r];
          for (int s = 0; top >= 0 && s < across.taps; ++s) {
            const int left = lefts[int64_t{place.column} * across.taps + s], tap = r * across.taps + s;
            if (left < 0) continue;
            const int64_t source = from.windows.window(place.image, top, left) * size.channels + c;
            const A* gradient = read_strip(from.dy, source);
            const uint8_t* chosen = from.argmax + source;
            write_strip(sums, width, [&](int i) {
              const A term = gradient[i];
              return sums[i] + (chosen[i] == tap ? term : 0);
            });
          }
        }
        write_strip(d_x + at, width, [&](int i) { return sums[i]; });
      }
    });
  });
}

}  // namespace

template <class T>
void pool_windows(Cpu& call, const Windows& windows, int64_t channels, const Normaliser<Wide<T>>& norm, const T* x,
                  const Pooled<T>& pooled) {
  Widened<T> wide(call);
  const int64_t count = windows.count() * channels;
  pool_strips(call, windows, channels, norm, wide.input(x, windows.pixels() * channels), kLowest<T>,
              {wide.output(pooled.y, count), pooled.argmax, wide.output(pooled.chosen, count)});
  wide.finish();
}

template <class T>
void unpool(Cpu& call, ChannelRows size, const Unpooling<T>& from, T* d_x) {
  Widened<T> wide(call);
  const int64_t count = size.rows * size.channels;
  const Wide<T>* dy = wide.input(from.dy, from.windows.count() * size.channels);
  unpool_strips(call, size, {from.windows, dy, from.argmax, wide.input(from.x, count), from.through},
                wide.output(d_x, count));
  wide.finish();
}

static const Registration<Cpu, MaxPool2d, MaxPool2dGrad> registration;

}  // namespace ort_ops
