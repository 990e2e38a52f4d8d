// CPU loops work on chunks of wide values that stay in the first-level cache. This file moves them in and out, so the
// arithmetic is a plain loop over float or double that the compiler vectorises.
#pragma once

#include "primitives/operands.h"

namespace ort_ops::cpu {

constexpr int kChunkSize = 512;

template <class A>
struct alignas(64) Chunk {
  A values[kChunkSize + 8];  // a broadcast writes whole vectors, past the end
};

template <class A, class T>
void widen_chunk(const T* from, int count, A* to);

template <class T>
const Wide<T>* read_broadcast(const Broadcast<T>& operand, int64_t begin, int count, Chunk<Wide<T>>& chunk);

// Streaming stores bypass the cache, which saves reading an output that would not stay there anyway.
template <class T>
bool should_stream(int64_t size) {
  constexpr int64_t kStreamingBytes = 32 << 20;
  return size * static_cast<int64_t>(sizeof(T)) >= kStreamingBytes;
}

void write_bytes(const void* from, size_t bytes, void* to, bool streaming);

template <class T>
void write(const Wide<T>* from, int count, T* to, bool streaming);

// Orders this thread's streaming stores before what it does next.
void finish_streaming();

// The hardware prefetcher stops at each page, and idles while we work on another operand's chunk.
template <class T>
void prefetch_after(const T* data, int count) {
  constexpr int kPrefetchDistance = 4096, kLine = 64;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(data) + kPrefetchDistance;
  for (size_t byte = 0; byte < count * sizeof(T); byte += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
}

// Each `read` gives `count` values from `begin` on, either in place or in `chunk`.
template <class A, class T>
const A* read(Dense<T> operand, int64_t begin, int count, Chunk<A>& chunk) {
  prefetch_after(operand.data + begin, count);
  if constexpr (std::is_same_v<A, T>) {
    return operand.data + begin;
  } else {
    widen_chunk(operand.data + begin, count, chunk.values);
    return chunk.values;
  }
}

template <class A, class T>
const A* read(DenseOrOnes<T> operand, int64_t begin, int count, Chunk<A>& chunk) {
  if (operand.data) return read(Dense<T>{operand.data}, begin, count, chunk);
  for (int i = 0; i < count; ++i) chunk.values[i] = 1;
  return chunk.values;
}

template <class A, class T>
const A* read(const Broadcast<T>& operand, int64_t begin, int count, Chunk<A>& chunk) {
  return read_broadcast(operand, begin, count, chunk);
}

template <class A>
struct AllOnes {
  A operator[](int) const { return 1; }
};

template <class A>
AllOnes<A> read(Ones, int64_t, int, Chunk<A>&) {
  return {};
}

// Extends the first `period` values to `count` by repeating them.
template <class T>
void repeat_period(T* values, int64_t period, int64_t count) {
  for (int64_t done = period; done < count; done *= 2)
    memcpy(values + done, values, lesser(done, count - done) * sizeof(T));
}

}  // namespace ort_ops::cpu
