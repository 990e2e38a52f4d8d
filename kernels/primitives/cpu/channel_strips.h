// CPU loops over a strip of neighbouring channels, whose parameters stay in the first-level cache.
#pragma once

#include "primitives/channels.h"
#include "primitives/cpu/isa.h"
#include "primitives/cpu/widened.h"

namespace ort_ops::cpu {

constexpr int kStripWidth = 256;

template <class A>
using Strip = A[kStripWidth];

// Rows [begin, end), which are the `part`th band, of `width` channels from `channel` on.
struct Patch {
  int64_t part, begin, end, channel;
  int width;
};

// The bands do not depend on the number of threads, and are short enough to be summed in float32.
constexpr int kBandRows = 128;

template <class Body>
void for_patches(Cpu& call, ChannelRows size, const Body& body) {
  const int64_t strips = ceil_div(size.channels, kStripWidth), bands = ceil_div(size.rows, kBandRows);
  call.parallel_for(bands * strips, kBandRows * lesser(size.channels, kStripWidth), [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t part = index / strips, begin = part * kBandRows, channel = index % strips * kStripWidth;
      const int width = lesser(kStripWidth, size.channels - channel);
      body(Patch{part, begin, lesser(begin + kBandRows, size.rows), channel, width});
    }
  });
}

// A strip from `offset` on; zeros for a null tensor.
template <class A>
const A* read_strip(const A* data, int64_t offset) {
  static constexpr Strip<A> kZeros = {};
  return data ? data + offset : kZeros;
}

// Writes `value(i)` for each i below `width`.
template <class A, class Value>
void write_strip(A* to, int width, const Value& value) {
#pragma GCC ivdep
  for (int i = 0; i < width; ++i) to[i] = value(i);
}

// Only float32 is worth compiling for a second instruction set.
template <class A, class Loop>
void run_strips(const Loop& loop) {
  if constexpr (std::is_same_v<A, float>) {
    vectorized(loop);
  } else {
    loop();
  }
}

// `value(channel)` for each channel, in scratch memory.
template <class Value>
auto per_channel(Cpu& call, int64_t channels, const Value& value) {
  auto* values = call.scratch<decltype(value(0))>(channels);
  for (int64_t c = 0; c < channels; ++c) values[c] = value(c);
  return values;
}

template <class A>
struct Affines {
  const A *mean, *gain, *bias;

  Affines(Cpu& call, int64_t channels, const Normaliser<A>& norm)
      : mean(per_channel(call, channels, [&](int64_t c) { return norm.mean(c); })),
        gain(per_channel(call, channels, [&](int64_t c) { return norm.gain(c); })),
        bias(per_channel(call, channels, [&](int64_t c) { return norm.bias(c); })) {}

  A operator()(int64_t c, A x) const { return normalised(x, mean[c], gain[c], bias[c]); }
};

}  // namespace ort_ops::cpu
