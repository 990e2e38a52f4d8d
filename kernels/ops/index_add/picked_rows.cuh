// GatherSum. A thread adds up a sequence, for a pack of the columns. So that a long one does not hold it up, each
// stretch of rows within one sequence is added up first, and then each such stretch of stretches.
#pragma once

#include "ops/index_add/operator.h"
#include "primitives/cuda/device.cuh"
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

  Segments segments;
  Picks picks;
  const T* table;
  Divisor<int64_t> packs;
  Totals* stretches[kLevels];  // [stretches, packs], from level 1

  __device__ Totals update(int64_t place, int64_t pack) const {
    const int64_t row = picks.row(place);
    Totals found;
    if (row == picks.rows) {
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

// Each of the level's `count` stretches is `length` rows long.
template <class S>
__global__ void add_stretches(const __grid_constant__ S sums, int level, int64_t length, int64_t count) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x, *offsets = sums.segments.offsets;
  int64_t stretch = thread, low = 0;
  const int64_t pack = sums.packs.split(stretch);
  if (stretch >= count) return;
  for (int64_t high = sums.segments.count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (offsets[middle] <= stretch * length ? low : high) = middle;
  }
  if (offsets[low + 1] < (stretch + 1) * length) return;
  typename S::Totals totals{};
  sums.add(level - 1, stretch * kStretch, (stretch + 1) * kStretch, pack, totals);
  sums.stretches[level][thread] = totals;
}

template <class S>
__global__ void add_sequences(const __grid_constant__ S sums, typename S::Totals* out) {
  const auto [offsets, count, rows, width] = sums.segments;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t sequence = thread;
  const int64_t pack = sums.packs.split(sequence);
  if (sequence >= count) return;
  int64_t begin = offsets[sequence], end = offsets[sequence + 1];
  const bool is_bad = offsets[0] != 0 || offsets[count] != rows || begin < 0 || begin > end || end > rows;
  typename S::Totals totals;
  for (auto& x : totals.of) x = is_bad ? not_a_number<typename S::A>() : 0;
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    if (is_bad) break;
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
void add_in_packs(Cuda& call, const Segments& segments, const Picks& picks, const T* table, Wide<T>* out) {
  using S = Sums<T, kSize>;
  const int64_t rows = segments.rows, packs = segments.width / kSize;
  S sums{segments, picks, table, packs, {}};
  for (int64_t level = 1, length = kStretch; level < kLevels && length <= rows; ++level, length *= kStretch) {
    const int64_t count = rows / length;
    sums.stretches[level] = call.scratch<typename S::Totals>(count * packs);
    call.launch(add_stretches<S>, ceil_div(count * packs, kThreads), kThreads, sums, level, length, count);
  }
  call.launch(add_sequences<S>, ceil_div(segments.count * packs, kThreads), kThreads, sums,
              reinterpret_cast<typename S::Totals*>(out));
}

}  // namespace cuda::picked

template <class T>
void sum_picked_rows(Cuda& call, const Segments& segments, const Picks& picks, const T* table, Wide<T>* out) {
  using namespace cuda;
  const bool in_packs = is_aligned(table) && is_aligned(out) && segments.width % kPackSize<T> == 0;
  (in_packs ? picked::add_in_packs<kPackSize<T>, T> : picked::add_in_packs<1, T>)(call, segments, picks, table, out);
}

}  // namespace ort_ops
