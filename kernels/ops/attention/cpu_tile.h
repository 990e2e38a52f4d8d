// A tile of scores on the CPU.
#pragma once

#include <algorithm>

#include "ops/attention/problem.h"
#include "primitives/cpu/gemm.h"

namespace ort_ops::attention {

constexpr int kTileRows = 64, kTileKeys = 256;

// Some queries of one head, and their scores for one run of keys after another.
template <class A>
class Tile {
 public:
  Tile(const Problem<A>& p, int64_t batch, int64_t head, int64_t query)
      : rows(lesser(p.queries() - query, kTileRows)),
        p_(p),
        batch_(batch),
        head_(head),
        query_(query),
        next_(p.keys()) {
    for (int row = 0; row < rows; ++row) {
      spans_[row] = p.mask.span(p.mask.row(batch, head, query + row), p.keys());
      next_ = lesser(next_, spans_[row].begin), end_ = greater(end_, spans_[row].end);
    }
  }

  // Moves on to the next keys that a row sees, if any, and fills `scores` with their dot products.
  bool advance() {
    key = next_, keys = lesser(end_ - key, kTileKeys), next_ += keys;
    if (keys <= 0) return false;
    cpu::gemm<A>({rows, keys, p_.q.size}, {of_queries(p_.q), p_.q.stride}, {of_keys(p_.k), p_.k.stride, true},
                 {scores[0], kTileKeys});
    return true;
  }

  // Turns a row into biased scores, and -inf outside its span.
  void finish(int row) {
    A* values = scores[row];
    const A scale = p_.scale;
    if (spans_[row].biased) {
      clear_blanks(row, values);
      const A* bias = p_.mask.bias + mask_index(row);
      const int64_t step = p_.mask.key_step;
      if (step == 1) {
        for (int64_t i = 0; i < keys; ++i) values[i] = values[i] * scale + bias[i];
      } else {
        for (int64_t i = 0; i < keys; ++i) values[i] = values[i] * scale + *bias;
      }
    } else {
      for (int64_t i = 0; i < keys; ++i) values[i] *= scale;
    }
    std::fill(values, values + std::clamp<int64_t>(spans_[row].begin - key, 0, keys), -INFINITY);
    std::fill(values + std::clamp<int64_t>(spans_[row].end - key, 0, keys), values + keys, -INFINITY);
  }

  void clear_blanks(int row, A* values) const {
    if (!p_.mask.blanks) return;
    const uint8_t* blanks = p_.mask.blanks + mask_index(row);
    for (int64_t i = 0; i < keys; ++i) values[i] = blanks[i * p_.mask.key_step] ? 0 : values[i];
  }

  // Multiplies a row of each of these by dropout's factors.
  template <class... Rows>
  void drop(int row, Rows*... values) const {
    if (!p_.dropout.step) return;
    const DropoutMask<A> mask = p_.dropout.mask();
    const uint32_t first = p_.draw(batch_, head_, query_ + row, key), count = keys;
    for (uint32_t i = 0; i < count; ++i) {
      const A factor = mask.factor(first, i);
      ((values[i] *= factor), ...);
    }
  }

  template <class T>
  T* of_queries(const Heads<T>& tensor, int row = 0) const {
    return tensor.at(batch_, head_, query_ + row);
  }

  template <class T>
  T* of_keys(const Heads<T>& tensor) const {
    return tensor.at(batch_, head_ / p_.group, key);
  }

  int64_t rows, key = 0, keys = 0;
  alignas(64) A scores[kTileRows][kTileKeys];

 private:
  int64_t mask_index(int row) const { return p_.mask.index(p_.mask.row(batch_, head_, query_ + row), key); }

  const Problem<A>& p_;
  int64_t batch_, head_, query_, next_, end_ = 0;
  Span spans_[kTileRows];
};

}  // namespace ort_ops::attention
