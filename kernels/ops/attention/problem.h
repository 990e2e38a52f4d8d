// What the attention kernels of both devices work on.
#pragma once

#include <cmath>

#include "primitives/dropout_mask.h"
#include "primitives/integers.h"

namespace ort_ops::attention {

// The heads of a tensor [batch, length, stride], which may hold other columns too.
template <class T>
struct Heads {
  T* data;
  int64_t length, stride, size;

  ORT_OPS_HOST_DEVICE T* at(int64_t batch, int64_t head, int64_t row = 0) const {
    return data + (batch * length + row) * stride + head * size;
  }
};

// The keys of one query that can have any weight. Unless `biased`, their scores need no change.
struct Span {
  int64_t begin, end;
  bool biased;
};

template <class A>
struct Mask {
  const A* bias;
  const uint8_t* blanks;
  const int64_t* spans;
  int64_t batch_step, head_step, query_step;  // in rows, and 0 where Bias broadcasts
  int64_t row_size, key_step;

  ORT_OPS_HOST_DEVICE int64_t row(int64_t batch, int64_t head, int64_t query) const {
    return batch * batch_step + head * head_step + query * query_step;
  }

  ORT_OPS_HOST_DEVICE int64_t index(int64_t row, int64_t key) const { return row * row_size + key * key_step; }

  ORT_OPS_HOST_DEVICE Span span(int64_t row, int64_t keys) const {
    if (!spans) return {0, keys, bias != nullptr};
    const int64_t* entry = spans + 3 * row;
    const int64_t begin = lesser(greater(entry[0], int64_t{0}), keys);
    return {begin, lesser(greater(entry[1], begin), keys), bias && entry[2]};
  }

  ORT_OPS_HOST_DEVICE bool is_blank(int64_t index) const { return blanks && blanks[index]; }
};

template <class A>
struct Dropout {
  const int64_t* step;  // null for no dropout
  DropoutSeed seed;
  DropoutMask<A> any_step;

  ORT_OPS_HOST_DEVICE DropoutMask<A> mask() const { return {seed.at_step(*step), any_step.threshold, any_step.scale}; }
};

template <class A>
struct Setup {
  int64_t batch, heads, group;  // `group` query heads share a head of K and V
  Mask<A> mask;
  Dropout<A> dropout;
  A scale;
  bool guarded, tf32;
};

template <class T>
struct Problem : Setup<Wide<T>> {
  using A = Wide<T>;

  Heads<const T> q, k, v;

  ORT_OPS_HOST_DEVICE int64_t queries() const { return q.length; }
  ORT_OPS_HOST_DEVICE int64_t keys() const { return k.length; }
  ORT_OPS_HOST_DEVICE int64_t kv_heads() const { return this->heads / this->group; }
  // Numbers the rows of scores.
  ORT_OPS_HOST_DEVICE int64_t row(int64_t b, int64_t head, int64_t query) const {
    return (b * this->heads + head) * queries() + query;
  }
  // Where a score lies in dropout's stream.
  ORT_OPS_HOST_DEVICE uint32_t draw(int64_t b, int64_t head, int64_t query, int64_t key) const {
    return residue(row(b, head, query) * keys() + key);
  }
  // Whether a row with this sum of powers gives zeros, and not what the division makes of it.
  ORT_OPS_HOST_DEVICE bool gives_zeros(A total) const { return (this->guarded || keys() == 0) && !(total > 0); }
  // What the backward pass divides the row's powers by.
  ORT_OPS_HOST_DEVICE A divisor(A total) const { return this->guarded && total == 0 ? 1 : total; }
};

template <class T>
struct Forward : Problem<T> {
  Heads<T> out;
  Wide<T>* stats;  // may be null
};

template <class T>
struct Backward : Problem<T> {
  Heads<const T> d_out, out;
  const Wide<T>* stats;
  Heads<T> d_q, d_k, d_v;       // the data of each may be null
  Wide<T>* d_scores = nullptr;  // only with a bias, and without blanks or spans
};

// What is subtracted from a row's scores, given the largest.
template <class A>
ORT_OPS_HOST_DEVICE A peak_of(A largest) {
  return largest > -INFINITY ? largest : 0;
}

// A key whose bias is at most kHidden gets a weight of exactly 0, if another of its row is above kSeen.
constexpr float kHidden = -0x1p100f, kSeen = -0x1p99f;

// Gathers the span of a row of Bias from its entries, in any order.
struct SpanFinder {
  int64_t begin = INT64_MAX, end = 0, plain = 0;
  bool seen = false;

  template <class A>
  ORT_OPS_HOST_DEVICE void add(int64_t key, A bias, bool blank) {
    if (!(bias <= kHidden)) begin = lesser(begin, key), end = greater(end, key + 1);
    plain += bias == 0 && !blank;
    seen |= bias > kSeen;
  }

  ORT_OPS_HOST_DEVICE void write(int64_t keys, int64_t* entry) const {
    const int64_t first = seen ? begin : 0, last = seen ? end : keys;
    entry[0] = first, entry[1] = last, entry[2] = plain != last - first;
  }
};

}  // namespace ort_ops::attention
