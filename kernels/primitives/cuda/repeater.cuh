// Reads packs of a broadcast operand.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/cuda/divisor.cuh"
#include "primitives/cuda/pack.cuh"
#include "primitives/operands.h"

namespace ort_ops::cuda {

template <class T>
struct Repeater {
  static constexpr int kSize = kPackSize<T>;

  const T* data;
  Divisor<int64_t> post, n, pre;
  int64_t small_size;
  bool has_outer, is_dense, is_streamed;

  explicit Repeater(const Broadcast<T>& operand)
      : data(operand.data),
        post(operand.layout.post),
        n(operand.layout.n),
        pre(operand.layout.pre),
        small_size(operand.layout.small_size()),
        has_outer(operand.layout.outer > 1),
        is_dense(small_size == operand.layout.large_size() && is_aligned(data)),
        is_streamed(operand.layout.pre == 1 && operand.layout.post < 32 * kSize) {}

  // For an operand with a value or more for every few packs, which then comes from memory rather than the cache.
  __device__ void prefetch(int64_t index) const {
    if (is_streamed) asm volatile("prefetch.global.L2 [%0];" ::"l"(data + post.quotient(index)));
  }

  __device__ Pack<T> load(int64_t index) const {
    const int64_t post_left = post.value() == 1 ? 1 : post.value() - post.split(index);
    int64_t source = index, n_left = n.value() - index, pre_left = pre.value();
    if (pre.value() > 1) {
      source = n.split(index);
      n_left = n.value() - source;
      if (has_outer) {
        pre_left -= pre.split(index);
        source += index * n.value();
      }
    }
    if (post_left >= kSize) return Pack<T>::splat(data[source]);
    if (post.value() == 1 && n_left >= kSize && is_aligned(data + source)) return Pack<T>::load(data + source);
    if (n_left >= kSize) return walk_row(data + source, post_left);
    return walk(source, post_left, n_left, pre_left);
  }

 private:
  // Counts beyond a pack's length make no difference, so 32 bits do.
  __device__ static int capped(int64_t count) { return lesser(count, kSize); }

  __device__ Pack<T> walk_row(const T* source, int post_left) const {
    Pack<T> pack{};
    const int period = capped(post.value());
    int step = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      pack.set(i, source[step]);
      if (i + 1 == post_left) post_left += period, ++step;
    }
    return pack;
  }

  __device__ Pack<T> walk(int64_t source, int post_left, int n_left, int64_t pre_left_in_full) const {
    Pack<T> pack{};
    int pre_left = capped(pre_left_in_full);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      pack.set(i, data[lesser(source, small_size - 1)]);
      if (--post_left > 0) continue;
      post_left = capped(post.value());
      ++source;
      if (--n_left > 0) continue;
      n_left = capped(n.value());
      if (--pre_left > 0) {
        source -= n.value();
      } else {
        pre_left = capped(pre.value());
      }
    }
    return pack;
  }
};

// The same values, perhaps from a table in scratch memory that is quicker to read.
template <class T>
Broadcast<T> tabulated(Cuda& call, const Broadcast<T>& operand);

}  // namespace ort_ops::cuda
