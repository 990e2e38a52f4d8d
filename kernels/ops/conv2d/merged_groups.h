// Groups too narrow to fill a vector are multiplied several at a time, as one group whose weights are mostly zeros.
#pragma once

#include <algorithm>

#include "ops/conv2d/operator.h"
#include "primitives/cpu/device.h"

namespace ort_ops::cpu {

struct MergedGroups {
  Convolution original, merged;

  explicit MergedGroups(const Convolution& conv) : original(conv), merged(conv) {
    constexpr int kVector = 16;
    if (conv.is_depthwise()) return;
    int together = greater(kVector / greater(conv.group_channels(), conv.group_filters()), 1);
    while (conv.groups % together) --together;
    merged.groups /= together;
  }

  template <class A>
  const A* weights(Cpu& call, const A* w) const {
    if (merged.groups == original.groups) return w;
    A* spread = call.scratch<A>(size());
    std::fill_n(spread, size(), 0);
    for (int64_t k = 0; k < original.filters; ++k)
      std::copy_n(w + k * original.depth(), original.depth(), spread + place(k));
    return spread;
  }

  // Has `fill(gradient)` compute the merged weights' gradient, and keeps the original's.
  template <class A, class Fill>
  void weight_gradient(Cpu& call, A* d_w, const Fill& fill) const {
    if (merged.groups == original.groups) return fill(d_w);
    A* spread = call.scratch<A>(size());
    fill(spread);
    for (int64_t k = 0; k < original.filters; ++k)
      std::copy_n(spread + place(k), original.depth(), d_w + k * original.depth());
  }

 private:
  int64_t size() const { return merged.filters * merged.depth(); }
  int64_t place(int64_t filter) const {
    return filter * merged.depth() + filter % merged.group_filters() / original.group_filters() * original.depth();
  }
};

}  // namespace ort_ops::cpu
