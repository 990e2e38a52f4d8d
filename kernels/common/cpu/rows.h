// The CPU's loops along a row. They hide the element type, so that a row's arithmetic is compiled only for wide types.
#pragma once

#include "common/cpu/add.h"
#include "common/cpu/chunks.h"
#include "common/cpu/device.h"
#include "common/cpu/isa.h"
#include "common/exponential.h"

namespace ort_ops::cpu {

// How many copied elements one element of a row operator is worth, when work is split among threads.
constexpr int64_t kRowCost = 4;

// Reads chunks of a tensor, which may be null. Each thread needs its own.
template <class A>
class Source {
 public:
  template <class T>
  Source(const T* data) : data_(data), read_(read_as<T>) {}

  explicit operator bool() const { return data_; }

  // Valid until the next call.
  const A* operator()(int64_t begin, int count) { return read_(data_, begin, count, chunk_); }

 private:
  template <class T>
  static const A* read_as(const void* data, int64_t begin, int count, Chunk<A>& chunk) {
    return read(Dense<T>{static_cast<const T*>(data)}, begin, count, chunk);
  }

  const void* data_;
  const A* (*read_)(const void*, int64_t, int, Chunk<A>&);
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

template <class A>
A add_up_chunk(const A* values, int count) {
  A total;
  vectorized([&] { total = add_up(values, count); });
  return total;
}

// The sum of term(i) over one chunk.
template <class A, class Term>
A sum_of(int count, const Term& term) {
  Chunk<A> terms;
  tabulate(terms.values, count, term);
  return add_up_chunk(terms.values, count);
}

template <class A>
LogSumExp<A> log_sum_exp(Source<A>& x, int64_t start, int64_t width);

}  // namespace ort_ops::cpu
