// Depthwise convolutions on the CPU. The sums for a vector of channels stay in registers.
#pragma once

#include "ops/conv2d/sweep.h"
#include "primitives/cpu/isa.h"

namespace ort_ops::cpu {

constexpr int kDepthwiseSums = 7;       // windows, or taps, at a time
constexpr int kDepthwiseWindows = 128;  // that a float32 sum takes at a time

// Calls `visit(vector, channel)` with a zero of the widest vector that is left, down to one channel.
template <class A, int kLanes = 64 / sizeof(A), class Visit>
void for_each_vector(int64_t channels, const Visit& visit, int64_t channel = 0) {
  typedef A Vector __attribute__((vector_size(kLanes * sizeof(A))));
  struct Zero {
    Vector value;
  };
  for (; channel + kLanes <= channels; channel += kLanes) visit(Zero{}, channel);
  if constexpr (kLanes > 1) for_each_vector<A, greater(kLanes / 4, 1)>(channels, visit, channel);
}

template <class Vector, class A>
void add_product(Vector& sum, const A* a, const A* b) {
  Vector left, right;
  memcpy(&left, a, sizeof(left)), memcpy(&right, b, sizeof(right));
  sum += left * right;
}

template <class A>
void multiply_depthwise(Cpu& call, const Sweep<A>& sweep, const A* matrix, const Target<A>& target) {
  const int64_t channels = target.channels;
  const Pieces groups{sweep.windows.size(), kDepthwiseSums};
  call.parallel_for(
      groups.count(), kDepthwiseSums * channels * ceil_div(sweep.taps.size() + 1, 8), [&](int64_t begin, int64_t end) {
        widely_vectorized([&] {
          for (int64_t group = begin; group < end; ++group) {
            const A* seen[kDepthwiseSums];
            A* to[kDepthwiseSums];
            // A short group repeats its last window.
            sweep.windows.each(groups[group],
                               [&](int64_t i, int64_t at) { std::fill(seen + i, std::end(seen), sweep.source + at); });
            target.places.each(groups[group],
                               [&](int64_t i, int64_t at) { std::fill(to + i, std::end(to), target.data + at); });
            for_each_vector<A>(channels, [&](auto zero, int64_t channel) {
              decltype(zero.value) sums[kDepthwiseSums] = {};
              const A* weights = matrix + channel;
              for (const int64_t tap : sweep.taps) {
#pragma GCC unroll 8
                for (int i = 0; i < kDepthwiseSums; ++i) add_product(sums[i], seen[i] + tap + channel, weights);
                weights += channels;
              }
#pragma GCC unroll 8
              for (int i = 0; i < kDepthwiseSums; ++i) {
                const auto sum = sums[i];
                if (target.channel_step == 1) memcpy(to[i] + channel, &sum, sizeof(sum));
                for (size_t c = 0; target.channel_step != 1 && c < sizeof(sum) / sizeof(A); ++c)
                  to[i][(channel + c) * target.channel_step] = sum[c];
              }
            });
          }
        });
      });
}

// Sums for each part of the windows, as [parts, channels, taps].
template <class A>
void sum_depthwise(Cpu& call, const Sweep<A>& sweep, const A* dy, int64_t channels, Pieces parts, A* partial) {
  const int64_t taps = sweep.taps.size();
  const Pieces runs = Pieces::even(taps, kDepthwiseSums);
  for_tasks<A>(call, parts.count(), taps * channels, [&](int64_t part, A* totals) {
    std::fill_n(totals, taps * channels, 0);
    const Pieces steps = Pieces::even(parts[part].count, kDepthwiseWindows);
    for (int64_t k = 0; k < steps.count(); ++k) {
      const Span windows{parts[part].first + steps[k].first, steps[k].count};
      int64_t places[kDepthwiseWindows];
      sweep.windows.each(windows, [&](int64_t i, int64_t at) { places[i] = at; });
      widely_vectorized([&] {
        for_each_vector<A>(channels, [&](auto zero, int64_t channel) {
          for (int64_t run = 0; run < runs.count(); ++run) {
            const Span own = runs[run];
            const A *seen[kDepthwiseSums], *slope = dy + windows.first * channels + channel;
            for (int s = 0; s < kDepthwiseSums; ++s)
              seen[s] = sweep.source + sweep.taps[own.first + lesser(s, own.count - 1)] + channel;
            decltype(zero.value) sums[kDepthwiseSums] = {}, total;
            for (int64_t i = 0; i < windows.count; ++i, slope += channels) {
#pragma GCC unroll 8
              for (int s = 0; s < kDepthwiseSums; ++s) add_product(sums[s], seen[s] + places[i], slope);
            }
#pragma GCC unroll 8
            for (int s = 0; s < kDepthwiseSums; ++s) {
              if (s >= own.count) break;
              memcpy(&total, totals + (own.first + s) * channels + channel, sizeof(total));
              total += sums[s];
              memcpy(totals + (own.first + s) * channels + channel, &total, sizeof(total));
            }
          }
        });
      });
    }
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t tap = 0; tap < taps; ++tap) partial[(part * channels + c) * taps + tap] = totals[tap * channels + c];
    }
  });
}

}  // namespace ort_ops::cpu
