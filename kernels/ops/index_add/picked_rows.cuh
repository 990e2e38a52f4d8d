// GatherAdd. A thread adds up a row's run, for a pack of the columns. So that a long run does not hold it up, each
// stretch of updates that has one target is added up first, and then each such stretch of stretches.
#pragma once

#include "ops/index_add/operator.h"
#include "ops/index_add/radix_sort.cuh"
#include "primitives/cuda/divisor.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/formula.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops {
namespace cuda::picked {

constexpr int kStretch = 64, kLevels = 3, kInFlight = 4;

template <class T, int kSize>
struct Sums {
  using A = Wide<T>;
  struct alignas(kSize > 1 ? 16 : sizeof(A)) Totals {
    A of[kSize];
  };

  Sorted sorted;
  const int64_t* picked;  // for each sorted update, its row of the table
  const T* table;
  int64_t table_rows;
  Divisor<int64_t> packs;
  Totals* stretches[kLevels];  // [stretches, packs], from level 1

  __device__ Totals update(int64_t place, int64_t pack) const {
    const int64_t row = picked[place];
    Totals found;
    if (row == table_rows) {
      for (A& x : found.of) x = not_a_number<A>();
    } else if constexpr (const T* first = table + (row * packs.value() + pack) * kSize; kSize == 1) {
      found.of[0] = widen(*first);
    } else {
      const Pack<T> loaded = Pack<T>::load(first);
#pragma unroll
      for (int j = 0; j < kSize; ++j) found.of[j] = widen(loaded.get(j));
    }
    return found;
  }

  __device__ void add(int level, int64_t begin, int64_t end, int64_t pack, Totals& totals) const {
    for (; begin < end; begin += kInFlight) {
      Totals terms[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t place = lesser(begin + i, end - 1);
        terms[i] = level ? stretches[level][place * packs.value() + pack] : update(place, pack);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < kSize; ++j) totals.of[j] += begin + i < end ? terms[i].of[j] : 0;
      }
    }
  }
};

static __global__ void pick(const Item* sorted, int64_t count, Picks picks, int64_t* picked) {
  const int64_t place = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (place < count) picked[place] = picks.row(sorted[place].source);
}

// Each of the level's `count` stretches is `length` updates long.
template <class S>
__global__ void add_stretches(const __grid_constant__ S sums, int level, int64_t length, int64_t count) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t stretch = thread;
  const int64_t pack = sums.packs.split(stretch);
  const Item* first = sums.sorted.items + stretch * length;
  if (stretch >= count || first->row != first[length - 1].row) return;
  typename S::Totals totals{};
  sums.add(level - 1, stretch * kStretch, (stretch + 1) * kStretch, pack, totals);
  sums.stretches[level][thread] = totals;
}

template <class S>
__global__ void add_runs(const __grid_constant__ S sums, int64_t rows, int64_t count, typename S::Totals* out) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t row = thread;
  const int64_t pack = sums.packs.split(row);
  if (row >= rows) return;
  typename S::Totals totals;
  for (auto& x : totals.of) x = sums.sorted.offsets[rows] < count ? not_a_number<typename S::A>() : 0;
  int64_t begin = sums.sorted.offsets[row], end = sums.sorted.offsets[row + 1];
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    const int64_t first = ceil_div(begin, kStretch), last = end / kStretch;
    const bool has_stretches = level + 1 < kLevels && first < last;
    sums.add(level, begin, has_stretches ? first * kStretch : end, pack, totals);
    if (!has_stretches) break;
    sums.add(level, last * kStretch, end, pack, totals);
    begin = first, end = last;
  }
  out[thread] = totals;
}

template <int kSize, class T>
void add_in_packs(Cuda& call, const Scatter& scatter, const Picks& picks, const T* table, Wide<T>* out) {
  using S = Sums<T, kSize>;
  const int64_t count = scatter.count, packs = scatter.width / kSize;
  int64_t* picked = call.scratch<int64_t>(count);
  S sums{sort_by_row(call, scatter), picked, table, picks.rows, packs, {}};
  call.launch(pick, ceil_div(count, kThreads), kThreads, sums.sorted.items, count, picks, picked);
  for (int64_t level = 1, length = kStretch; level < kLevels && length <= count; ++level, length *= kStretch) {
    sums.stretches[level] = call.scratch<typename S::Totals>(count / length * packs);
    call.launch(add_stretches<S>, ceil_div(count / length * packs, kThreads), kThreads, sums, level, length,
                count / length);
  }
  call.launch(add_runs<S>, ceil_div(scatter.rows * packs, kThreads), kThreads, sums, scatter.rows, count,
              reinterpret_cast<typename S::Totals*>(out));
}

}  // namespace cuda::picked

template <class T>
void add_picked_rows(Cuda& call, const Scatter& scatter, const Picks& picks, const T* table, Wide<T>* out) {
  using namespace cuda;
  const bool in_packs = is_aligned(table) && is_aligned(out) && scatter.width % kPackSize<T> == 0;
  (in_packs ? picked::add_in_packs<kPackSize<T>, T> : picked::add_in_packs<1, T>)(call, scatter, picks, table, out);
}

}  // namespace ort_ops
