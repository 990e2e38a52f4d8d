// Attention without tensor cores, for any type, head size and GPU. A warp owns one row and some columns of a result.
// Its lanes each find the weight of one other row, and then each add up the columns that they hold.
#pragma once

#include "attention/problem.h"

namespace ort_ops::attention::plain {

constexpr int kWarps = 4, kPerLane = 4, kColumns = 32 * kPerLane;

template <class A, class Combine>
__device__ A across_lanes(A value, const Combine& combine) {
  for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <class T>
__device__ Wide<T> dot(const T* a, const T* b, int64_t size) {
  Wide<T> sum = 0;
#pragma unroll 2
  for (int64_t i = 0; i < size; ++i) sum += widen(a[i]) * widen(b[i]);
  return sum;
}

// A result [batch, length, heads x size], with the warp's place in it.
struct Place {
  __host__ __device__ Place(int64_t batches, int64_t heads, int64_t length, int64_t size)
      : parts(greater(ceil_div(size, kColumns), int64_t{1})),
        heads(heads),
        length(length),
        warps(batches * heads * length * parts) {}

  int64_t blocks() const { return ceil_div(warps, kWarps); }

  // False for a warp past the end.
  __device__ bool find() {
    const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, whole = warp / parts, plane = whole / length;
    column = (warp - whole * parts) * kColumns + threadIdx.x % 32, row = whole - plane * length;
    batch = plane / heads, head = plane - batch * heads;
    return warp < warps;
  }

  int64_t parts, heads, length, warps, batch = 0, head = 0, row = 0, column = 0;
};

template <class T>
struct RowSum {
  // Adds `count` rows from `first` on. Each lane gives the weight of one.
  __device__ void add(const Heads<const T>& rows, const T* first, int64_t count, int64_t column, Wide<T> weight) {
    Wide<T> part[kPerLane] = {};
#pragma unroll 1
    for (int row = 0; row < lesser(count, 32); ++row, first += rows.stride) {
      const Wide<T> factor = __shfl_sync(~0u, weight, row);
      for (int i = 0; i < kPerLane; ++i) {
        if (column + 32 * i < rows.size) part[i] += factor * widen(first[column + 32 * i]);
      }
    }
    for (int i = 0; i < kPerLane; ++i) sums[i] += part[i];
  }

  __device__ void write(const Heads<T>& to, const Place& at, Wide<T> factor) const {
    for (int i = 0; i < kPerLane; ++i) {
      if (!to.data || at.column + 32 * i >= to.size) return;
      to.at(at.batch, at.head, at.row)[at.column + 32 * i] = narrow<T>(sums[i] * factor);
    }
  }

  Wide<T> sums[kPerLane] = {};
};

template <class T>
__device__ Wide<T> score(const Problem<T>& p, int64_t batch, int64_t head, int64_t query, int64_t key) {
  const int64_t index = p.mask.index(p.mask.row(batch, head, query), key);
  const Wide<T> product = dot(p.q.at(batch, head, query), p.k.at(batch, head / p.group, key), p.q.size);
  return fma(p.mask.is_blank(index) ? 0 : product, p.scale, p.mask.bias ? p.mask.bias[index] : 0);
}

template <class T>
__device__ Wide<T> dropout_factor(const Problem<T>& p, int64_t batch, int64_t head, int64_t query, int64_t key) {
  return p.dropout.step ? p.dropout.mask().factor(p.draw(batch, head, query, key), 0) : 1;
}

template <class T>
__global__ void attend_rows(const Forward<T> p, Place at) {
  using A = Wide<T>;
  if (!at.find()) return;
  const Span span = p.mask.span(p.mask.row(at.batch, at.head, at.row), p.keys());
  RowSum<T> out;
  A largest = -INFINITY, total = 0;
  for (int64_t first = span.begin; first < span.end; first += 32) {
    const int64_t key = first + threadIdx.x % 32;
    const A own = key < span.end ? score(p, at.batch, at.head, at.row, key) : -INFINITY, before = largest;
    largest = fmax(before, across_lanes(own, [](A a, A b) { return fmax(a, b); }));
    const A fade = exp(before - peak_of(largest)), power = exp(own - peak_of(largest));
    total = total * fade + across_lanes(power, [](A a, A b) { return a + b; });
    for (A& sum : out.sums) sum *= fade;
    out.add(p.v, p.v.at(at.batch, at.head / p.group, first), span.end - first, at.column,
            power * dropout_factor(p, at.batch, at.head, at.row, key));
  }
  if (p.gives_zeros(total)) out = {};
  out.write(p.out, at, p.gives_zeros(total) ? 0 : 1 / total);
  if (p.stats && at.column < 2)
    p.stats[2 * p.row(at.batch, at.head, at.row) + at.column] = at.column ? total : peak_of(largest);
}

template <class A>
struct Pair {
  A weight = 0, d_score = 0;
};

template <class T>
__device__ Pair<Wide<T>> differentiate(const Backward<T>& p, int64_t batch, int64_t head, int64_t query, int64_t key) {
  const int64_t row = p.mask.row(batch, head, query);
  const Span span = p.mask.span(row, p.keys());
  if (key < span.begin || key >= span.end) return {};
  const Wide<T>* stats = p.stats + 2 * p.row(batch, head, query);
  const Wide<T> weight = exp(score(p, batch, head, query, key) - stats[0]) / p.divisor(stats[1]);
  const Wide<T> factor = dropout_factor(p, batch, head, query, key);
  if (p.mask.is_blank(p.mask.index(row, key))) return {weight * factor, 0};
  const T *d_out = p.d_out.at(batch, head, query), *out = p.out.at(batch, head, query);
  const Wide<T> d_weight = factor * dot(d_out, p.v.at(batch, head / p.group, key), p.v.size);
  return {weight * factor, weight * (d_weight - dot(d_out, out, p.v.size))};
}

template <class T>
__global__ void query_gradient_rows(const Backward<T> p, Place at) {
  if (!at.find()) return;
  const Span span = p.mask.span(p.mask.row(at.batch, at.head, at.row), p.keys());
  RowSum<T> d_query;
  for (int64_t first = span.begin; first < span.end; first += 32) {
    const auto pair = differentiate(p, at.batch, at.head, at.row, first + threadIdx.x % 32);
    d_query.add(p.k, p.k.at(at.batch, at.head / p.group, first), span.end - first, at.column, pair.d_score);
  }
  d_query.write(p.d_q, at, p.scale);
}

template <class T>
__global__ void key_gradient_rows(const Backward<T> p, Place at) {
  if (!at.find()) return;
  RowSum<T> d_key, d_value;
  for (int64_t head = at.head * p.group; head < (at.head + 1) * p.group; ++head) {
    for (int64_t first = 0; first < p.queries(); first += 32) {
      const int64_t query = first + threadIdx.x % 32, count = p.queries() - first;
      const auto pair = query < p.queries() ? differentiate(p, at.batch, head, query, at.row) : Pair<Wide<T>>{};
      d_key.add(p.q, p.q.at(at.batch, head, first), count, at.column, pair.d_score);
      d_value.add(p.d_out, p.d_out.at(at.batch, head, first), count, at.column, pair.weight);
    }
  }
  d_key.write(p.d_k, at, p.scale);
  d_value.write(p.d_v, at, 1);
}

}  // namespace ort_ops::attention::plain
