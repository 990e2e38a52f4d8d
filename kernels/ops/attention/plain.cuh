// Attention without tensor cores, for any type, head size and GPU. A block makes one tile of one head of a result.
#pragma once

#include "ops/attention/plain_products.cuh"
#include "primitives/exponential.h"

namespace ort_ops::attention::plain {

struct Place {
  int64_t batch, head, row, column;
};

// The tiles of a result.
struct Tiles {
  Tiles(int64_t batch, int64_t heads, int64_t length, int64_t size)
      : heads(heads),
        down(ceil_div(length, kTile)),
        along(greater(ceil_div(size, kTile), 1)),
        count(batch * heads * down * along) {}

  __device__ Place find(unsigned index) const {
    const unsigned strip = index / along, plane = strip / down;
    return {plane / heads, plane % heads, int64_t{strip % down} * kTile, int64_t{index % along} * kTile};
  }

  unsigned heads, down, along;
  int64_t count;
};

// The queries from `query` on, of one head, against the keys from `key` on. A thread's are `i` and `j` past its first.
template <class T>
struct ScoreTile {
  using A = Wide<T>;

  // Whether any of the queries sees any of the keys.
  __device__ bool is_seen() const {
    const Span span = span_of(query + threadIdx.x % kTile);
    return __syncthreads_or(span.begin < key + kTile && span.end > key);
  }

  // The biased scores, and -inf outside the spans.
  __device__ Patch<A> scores(Memory<A>& memory) {
    Patch<A> found;
    found.add_dots(memory, queries(p.q), keys(p.k));
    A biases[kEach][kEach];
    const DropoutMask<A> mask = p.dropout.step ? p.dropout.mask() : DropoutMask<A>{};
#pragma unroll 1
    for (int i = 0; i < kEach; ++i) {
      const Span span = span_of(query_at(i));
#pragma unroll 1
      for (int j = 0; j < kEach; ++j) {
        const int64_t own = key + first_column() + j, index = p.mask.index(p.mask.row(batch, head, query_at(i)), own);
        const bool inside = own >= span.begin && own < span.end;
        biases[i][j] = !inside ? -INFINITY : span.biased ? p.mask.bias[index] : 0;
        blank |= (!inside || p.mask.is_blank(index)) << (kEach * i + j);
        dropped |= (p.dropout.step && mask.factor(p.draw(batch, head, query_at(i), own), 0) == 0) << (kEach * i + j);
      }
    }
    found.for_each([&](A& x, int i, int j) { x = fma(is_blank(i, j) ? 0 : x, p.scale, biases[i][j]); });
    return found;
  }

  __device__ bool is_blank(int i, int j) const { return blank >> (kEach * i + j) & 1; }
  __device__ A drop(A x, int i, int j) const {
    return dropped >> (kEach * i + j) & 1 ? 0 : p.dropout.step ? x * p.dropout.any_step.scale : x;
  }

  __device__ int64_t query_at(int i) const { return query + first_row() + i; }
  __device__ Rows<const T> queries(const Heads<const T>& tensor) const { return {tensor, batch, head, query}; }
  __device__ Rows<const T> keys(const Heads<const T>& tensor) const { return {tensor, batch, kv_head, key}; }
  __device__ Span span_of(int64_t row) const {
    return row < p.queries() ? p.mask.span(p.mask.row(batch, head, row), p.keys()) : Span{0, 0, false};
  }

  const Problem<T>& p;
  int64_t batch, head, kv_head, query, key;
  unsigned blank = 0, dropped = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads) attend_plainly(const __grid_constant__ Forward<T> p, const Tiles tiles) {
  using A = Wide<T>;
  __shared__ Memory<A> memory;
  const Place at = tiles.find(blockIdx.x);
  const unsigned kv_head = static_cast<unsigned>(at.head) / static_cast<unsigned>(p.group);
  Patch<A> out;
  A largest[kEach] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, total[kEach] = {};
  for (int64_t key = 0; key < p.keys(); key += kTile) {
    ScoreTile<T> tile{p, at.batch, at.head, kv_head, at.row, key};
    if (!tile.is_seen()) continue;
    Patch<A> scores = tile.scores(memory);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const A before = largest[i];
      for (A score : scores.values[i]) largest[i] = fmax(largest[i], score);
      largest[i] = across<kSide>(largest[i], [](A a, A b) { return fmax(a, b); });
      const A fade = exp_nonpositive(before - peak_of(largest[i]));
      total[i] *= fade;
      for (A& sum : out.values[i]) sum *= fade;
    }
    scores.for_each([&](A& x, int i, int j) {
      x = exp_nonpositive(x - peak_of(largest[i]));
      total[i] += x, x = tile.drop(x, i, j);
    });
    out.add_weighted(memory, scores, false, tile.keys(p.v), at.column);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const A whole = across<kSide>(total[i], [](A a, A b) { return a + b; }), share = 1 / whole;
    for (A& sum : out.values[i]) sum = p.gives_zeros(whole) ? 0 : sum * share;
    if (const int64_t query = at.row + first_row() + i;
        p.stats && query < p.queries() && at.column + first_column() == 0) {
      A* stats = p.stats + 2 * p.row(at.batch, at.head, query);
      stats[0] = peak_of(largest[i]), stats[1] = whole;
    }
  }
  out.write(Rows<T>(p.out, at.batch, at.head, at.row), at.column);
}

template <class A>
struct RowNumbers {
  A peak, share, delta;
};

// One for each query, by kSide lanes.
template <class T>
__global__ void find_row_numbers(const __grid_constant__ Backward<T> p, RowNumbers<Wide<T>>* numbers, int64_t count) {
  using A = Wide<T>;
  const int64_t row = lesser((int64_t{blockIdx.x} * kThreads + threadIdx.x) / kSide, count - 1),
                plane = row / p.queries();
  const int64_t batch = plane / p.heads, head = plane - batch * p.heads, query = row - plane * p.queries();
  const T *d_out = p.d_out.at(batch, head, query), *out = p.out.at(batch, head, query);
  A delta = 0;
#pragma unroll 1
  for (int64_t i = threadIdx.x % kSide; i < p.out.size; i += kSide) delta += widen(d_out[i]) * widen(out[i]);
  delta = across<kSide>(delta, [](A a, A b) { return a + b; });
  if (threadIdx.x % kSide == 0) numbers[row] = {p.stats[2 * row], 1 / p.divisor(p.stats[2 * row + 1]), delta};
}

// The first blocks make dK and dV, and the rest dQ.
template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_plainly(const __grid_constant__ Backward<T> p, const RowNumbers<Wide<T>>* numbers,
                          const Tiles of_keys, const Tiles of_queries) {
  using A = Wide<T>;
  __shared__ Memory<A> memory;
  const bool owns_keys = blockIdx.x < of_keys.count;
  const Place at = owns_keys ? of_keys.find(blockIdx.x) : of_queries.find(blockIdx.x - of_keys.count);
  const unsigned kv_head = static_cast<unsigned>(at.head) / static_cast<unsigned>(owns_keys ? 1 : p.group);
  Patch<A> d_own, d_values;
  for (int64_t member = 0; member < (owns_keys ? p.group : 1); ++member) {
    for (int64_t other = 0; other < (owns_keys ? p.queries() : p.keys()); other += kTile) {
      const int64_t head = owns_keys ? at.head * p.group + member : at.head;
      ScoreTile<T> tile{p, at.batch, head, kv_head, owns_keys ? other : at.row, owns_keys ? at.row : other};
      if (!tile.is_seen()) continue;
      Patch<A> weights = tile.scores(memory), d_scores;
      d_scores.add_dots(memory, tile.queries(p.d_out), tile.keys(p.v));
      RowNumbers<A> rows[kEach] = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (tile.query_at(i) < p.queries()) rows[i] = numbers[p.row(at.batch, head, tile.query_at(i))];
      }
      d_scores.for_each([&](A& d, int i, int j) {
        const A weight = exp_nonpositive(weights.values[i][j] - rows[i].peak) * rows[i].share;
        d = tile.is_blank(i, j) ? 0 : weight * (tile.drop(d, i, j) - rows[i].delta);
        const int64_t query = tile.query_at(i), key = tile.key + first_column() + j;
        if (p.d_scores && !owns_keys && at.column == 0 && query < p.queries() && key < p.keys()) {
          p.d_scores[p.row(at.batch, head, query) * p.keys() + key] = d;
        }
        d *= p.scale;
        weights.values[i][j] = tile.drop(weight, i, j);
      });
      d_own.add_weighted(memory, d_scores, owns_keys, owns_keys ? tile.queries(p.q) : tile.keys(p.k), at.column);
      if (owns_keys) d_values.add_weighted(memory, weights, true, tile.queries(p.d_out), at.column);
    }
  }
  if (const Heads<T>& to = owns_keys ? p.d_k : p.d_q; to.data)
    d_own.write(Rows<T>(to, at.batch, at.head, at.row), at.column);
  if (owns_keys && p.d_v.data) d_values.write(Rows<T>(p.d_v, at.batch, at.head, at.row), at.column);
}

}  // namespace ort_ops::attention::plain
