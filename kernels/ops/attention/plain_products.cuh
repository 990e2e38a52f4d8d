// Products of 64 x 64 tiles without tensor cores. Each of a block's 16 x 16 threads holds 4 x 4 entries.
#pragma once

#include "ops/attention/problem.h"

namespace ort_ops::attention::plain {

constexpr int kSide = 16, kThreads = kSide * kSide, kEach = 4, kTile = kSide * kEach;

__device__ inline int first_row() { return threadIdx.x / kSide * kEach; }
__device__ inline int first_column() { return threadIdx.x % kSide * kEach; }

// Combines the values of `kLanes` neighbouring lanes.
template <int kLanes, class A, class Combine>
__device__ A across(A value, const Combine& combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

template <class A>
struct alignas(16) Line {
  A values[kTile + 4];
};

template <class A>
struct Memory {
  Line<A> left[kTile], right[kSide];
};

// Up to a tile's rows of one head, from `first` on. Beyond them it is zero.
template <class T>
struct Rows {
  __device__ Rows(const Heads<T>& tensor, int64_t batch, int64_t head, int64_t first)
      : data(tensor.at(batch, head, first)), count(tensor.length - first), stride(tensor.stride), size(tensor.size) {}

  __device__ bool has(int row, int64_t column) const { return row < count && column < size; }
  __device__ auto read(int row, int64_t column) const {
    return has(row, column) ? widen(data[row * stride + column]) : 0;
  }

  T* data;
  int64_t count, stride, size;
};

template <class A>
struct Patch {
  template <class Visit>
  __device__ void for_each(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kEach * kEach; ++n) visit(values[n / kEach][n % kEach], n / kEach, n % kEach);
  }

  // Adds the dot product of each of these rows with each of those.
  template <class T>
  __device__ void add_dots(Memory<A>& memory, const Rows<const T>& these, const Rows<const T>& those) {
#pragma unroll 1
    for (int64_t first = 0; first < these.size; first += kSide) {
      __syncthreads();
      for (int row = threadIdx.x / kSide, term = threadIdx.x % kSide; row < kTile; row += kSide) {
        memory.left[term].values[row] = these.read(row, first + term);
        memory.right[term].values[row] = those.read(row, first + term);
      }
      __syncthreads();
      add_terms(memory.left, memory.right);
    }
  }

  // Adds `weights`, or their transpose, times the columns of `rows` from `column` on.
  template <class T>
  __device__ void add_weighted(Memory<A>& memory, Patch weights, bool transposed, const Rows<const T>& rows,
                               int64_t column) {
    __syncthreads();
    weights.for_each([&](A weight, int i, int j) {
      const int row = first_row() + i, other = first_column() + j;
      memory.left[transposed ? row : other].values[transposed ? other : row] = weight;
    });
    Patch part;  // a long sum is more accurate in parts
#pragma unroll 1
    for (int first = 0; first < lesser(rows.count, kTile); first += kSide) {
      if (first > 0) __syncthreads();
      for (int term = threadIdx.x / kTile, place = threadIdx.x % kTile; term < kSide; term += kThreads / kTile) {
        memory.right[term].values[place] = rows.read(first + term, column + place);
      }
      __syncthreads();
      part.add_terms(memory.left + first, memory.right);
    }
    for_each([&](A& sum, int i, int j) { sum += part.values[i][j]; });
  }

  template <class T>
  __device__ void write(const Rows<T>& to, int64_t column) {
    column += first_column();
    for_each([&](A value, int i, int j) {
      if (to.has(first_row() + i, column + j)) to.data[(first_row() + i) * to.stride + column + j] = narrow<T>(value);
    });
  }

  __device__ void add_terms(const Line<A>* left, const Line<A>* right) {
#pragma unroll 2
    for (int term = 0; term < kSide; ++term) {
      for_each([&](A& sum, int i, int j) {
        sum += left[term].values[first_row() + i] * right[term].values[first_column() + j];
      });
    }
  }

  A values[kEach][kEach] = {};
};

}  // namespace ort_ops::attention::plain
