// The CPU's loops along a row. They hide the element type, so that a row's arithmetic is compiled only for wide types.
#pragma once

#include "primitives/cpu/add.h"
#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"
#include "primitives/cpu/isa.h"
#include "primitives/exponential.h"

namespace ort_ops::cpu {

// How many copied elements one element of a row operator is worth, when work is split among threads.
constexpr int64_t kRowCost = 4;

// Reads chunks of a tensor, which may be null. Each thread needs its own.
template <class A>
class Source {
 public:
  template <class T>
  Source(const T* data) : data_(data), read_(std::is_same_v<A, T> ? nullptr : read_as<T>) {}

  explicit operator bool() const { return data_; }

  // Valid until the next call.
  const A* operator()(int64_t begin, int count) {
    if (!read_ && begin < furthest_) return static_cast<const A*>(data_) + begin;
    furthest_ = begin + count;
    return read_ ? read_(data_, begin, count, chunk_) : read_as<A>(data_, begin, count, chunk_);
  }

 private:
  template <class T>
  static const A* read_as(const void* data, int64_t begin, int count, Chunk<A>& chunk) {
    return read(Dense<T>{static_cast<const T*>(data)}, begin, count, chunk);
  }

  const void* data_;
  const A* (*read_)(const void*, int64_t, int, Chunk<A>&);
  int64_t furthest_ = 0;  // what lies before it needs no prefetching
  Chunk<A> chunk_;
};

// Sets out[i] to value(i), which may read out[i] but no other entry.
template <class A, class Value>
void tabulate(A* out, int count, const Value& shared_value) {
  vectorized([out, count, &shared_value] {
    const Value value = shared_value;
    A* const to = out;
    const int end = count;
#pragma GCC ivdep
    for (int i = 0; i < end; ++i) to[i] = value(i);
  });
}

// Writes chunks of a tensor, which may be null.
template <class A>
class Sink {
 public:
  template <class T>
  Sink(T* data) : data_(data), write_(std::is_same_v<A, T> ? nullptr : write_as<T>) {}

  explicit operator bool() const { return data_; }

  template <class Value>
  void operator()(int64_t begin, int count, const Value& value) const {
    Chunk<A> chunk;
    tabulate(write_ ? chunk.values : static_cast<A*>(data_) + begin, count, value);
    if (write_) write_(chunk.values, count, data_, begin);
  }

 private:
  template <class T>
  static void write_as(const A* values, int count, void* data, int64_t begin) {
    write(values, count, static_cast<T*>(data) + begin, false);
  }

  void* data_;
  void (*write_)(const A*, int, void*, int64_t);
};

// Calls `visit(column, count)` on the chunks of a row.
template <class Visit>
void for_each_chunk(int64_t width, const Visit& visit) {
  for (int64_t column = 0; column < width; column += kChunkSize) visit(column, lesser(kChunkSize, width - column));
}

// The sums over one chunk of the Results of terms(i). The order of additions is the same for every vector width.
template <class A, int kCount, class Terms>
Results<A, kCount> sums_of(int count, const Terms& shared_terms) {
  typedef A Vector __attribute__((vector_size(8 * sizeof(A)), aligned(alignof(A)), may_alias));
  constexpr int kStep = 16;
  Results<A, kCount> totals;
  vectorized([count, &shared_terms, &totals] {
    const Terms terms = shared_terms;
    const int whole = count / kStep * kStep, rest = count - whole;
    A step[kCount][kStep];
    const auto fill = [&](int first, int length) {
      for (int i = 0; i < length; ++i) {
        const Results<A, kCount> next = terms(first + i);
        for (int k = 0; k < kCount; ++k) step[k][i] = next.values[k];
      }
    };
    Vector lanes[kCount] = {};
    for (int first = 0; first < whole; first += kStep) {
      fill(first, kStep);
      for (int k = 0; k < kCount; ++k)
        lanes[k] += *reinterpret_cast<Vector*>(step[k]) + *reinterpret_cast<Vector*>(step[k] + 8);
    }
    fill(whole, rest);
    for (int k = 0; k < kCount; ++k) {
      const Vector& v = lanes[k];
      totals.values[k] = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])) + add_up(step[k], rest);
    }
  });
  return totals;
}

template <class A, class Term>
A sum_of(int count, const Term& term) {
  return sums_of<A, 1>(count, [term](int i) { return Results<A, 1>{term(i)}; }).values[0];
}

template <class A>
LogSumExp<A> log_sum_exp(Source<A>& x, int64_t start, int64_t width);

}  // namespace ort_ops::cpu
