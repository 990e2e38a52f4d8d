// What an operator hands to a device's two loops:
//
//   map(call, size, math, outputs, operands...)         applies `math` to each element
//   sum(call, layout, math, sums, outputs, operands...) does the same, and sums one more result down `layout`
//
// `math` is a host-and-device functor. It takes one Wide<T> from each operand and returns Results: one for each
// output, then the term to sum. An operator therefore states its formula once, for every device and type.
#pragma once

#include "primitives/integers.h"
#include "primitives/layout.h"

namespace ort_ops {

// A tensor with a value for each element.
template <class T>
struct Dense {
  const T* data;
};

// The same, or all ones if null.
template <class T>
struct DenseOrOnes {
  const T* data;
};

// All ones, at no cost.
struct Ones {};

// The small tensor of a layout, repeated to fill the large one.
template <class T>
struct Broadcast {
  const T* data;
  Layout layout;
};

template <class A, int kCount>
struct Results {
  A values[kCount];
};

// A null output is not written.
template <class T, int kCount>
struct Outputs {
  T* data[kCount > 0 ? kCount : 1];
};

// Where sums go: to `wide` if it is set, for more summing, and otherwise rounded into `rounded`.
template <class T>
struct Sums {
  T* rounded;
  Wide<T>* wide = nullptr;

  ORT_OPS_HOST_DEVICE void set(int64_t index, Wide<T> value) const {
    if (wide) {
      wide[index] = value;
    } else {
      rounded[index] = narrow<T>(value);
    }
  }
};

struct Identity {
  template <class A>
  ORT_OPS_HOST_DEVICE Results<A, 1> operator()(A value) const {
    return {value};
  }
};

// In how many equal bands a map should cut its elements, advancing through all of them together. A broadcast operand
// too large for the cache is then read from memory once, rather than once for each repeat.
template <class Operand>
int64_t band_count(const Operand&) {
  return 1;
}

template <class T>
int64_t band_count(const Broadcast<T>& operand) {
  constexpr int64_t kCachedBytes = 1 << 20;
  const Layout& layout = operand.layout;
  return layout.outer == 1 && layout.n * static_cast<int64_t>(sizeof(T)) > kCachedBytes ? layout.pre : 1;
}

template <class... Operands>
int64_t most_bands(const Operands&... operands) {
  int64_t bands = 1;
  ((bands = greater(bands, band_count(operands))), ...);
  return bands;
}

// Calls `produce(Sums<T>)` to fill [outer, parts, n], and adds the parts up into `sums`.
template <class T, class Device, class Produce>
void sum_in_parts(Device& call, const Layout& layout, int64_t parts, Sums<T> sums, Produce produce) {
  if (parts == 1) return produce(sums);
  const Layout partial{layout.outer, parts, layout.n, 1};
  Wide<T>* values = call.template scratch<Wide<T>>(partial.large_size());
  produce(Sums<T>{nullptr, values});
  add_parts(call, partial, values, sums);
}

}  // namespace ort_ops
