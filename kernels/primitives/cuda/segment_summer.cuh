// Sums a stretch of rows with a team of threads, for sum_segments.cu.
#pragma once

#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/pack.cuh"
#include "primitives/operands.h"
#include "primitives/segments.h"

namespace ort_ops::cuda {

constexpr int kSegmentThreads = 128;

// A team reads [rows, tile width] at each step, a pack for each thread. A block holds `count` teams.
struct Teams {
  Teams(int rows, int64_t width, int tile_width, int pack_size, int most_teams)
      : rows(rows),
        stride(rows * width),
        step_size(rows * tile_width),
        threads(ceil_div(step_size.value(), pack_size)),
        count(lesser(kSegmentThreads / threads.value(), most_teams)),
        fold(kSegmentThreads, count, rows, tile_width, 1, threads.value() * pack_size) {}

  int rows;
  uint32_t stride;
  Divisor<int> step_size, threads;
  int count;
  Fold fold;
};

// One thread's sums, for one tile of columns. With kAligned a step moves by whole packs, and a team starts at the
// aligned pack before its first row. Otherwise it reads through windows.
template <class T, bool kAligned>
class SegmentSummer {
  using A = Wide<T>;
  static constexpr int kSize = kPackSize<T>, kSlots = kAligned ? 6 : 3;

 public:
  __device__ SegmentSummer(const Segments& segments, const T* rows, Divisor<int> tile_width, int64_t column, A* shared)
      : rows_(rows),
        size_(segments.rows * segments.width),
        width_(segments.width),
        first_column_(column),
        tile_width_(tile_width),
        columns_(lesser(tile_width.value(), segments.width - column)),
        shared_(shared) {}

  __device__ int64_t start_of_row(int64_t row) const { return row * width_ + first_column_; }

  // Where the tile spans whole rows, a pack runs on into the next row. Otherwise a step is one row, and what a pack
  // picks up beyond it goes unused.
  __device__ void add_rows(const Teams& teams, int member, int64_t begin, int length) {
    const int place = member * kSize;
    lead_ = kAligned ? start_of_row(begin) & (kSize - 1) : 0;
    int full_steps = length * tile_width_.value() + lead_ - place - 1;
    if (full_steps < 0 || (teams.rows == 1 && place >= columns_)) return;
    const int in_last_pack = teams.step_size.split(full_steps) + 1;

    // Only the last pack can reach beyond the sequence, or the tensor.
    const int64_t first = start_of_row(begin) + (place - lead_), last = first + int64_t{full_steps} * teams.stride;
    Window<T> last_window{};  // not {pack}: nvcc 13.0 left the other members of that undefined
    if (last + 2 * kSize <= size_) {
      last_window = load(rows_ + last);
    } else {
      last_window.low = Pack<T>::load_some(rows_ + last, size_ - last);
    }
    int skipped = member == 0 ? lead_ : 0;
#pragma unroll 1
    for (uint32_t step = 0; step < full_steps; step += kSlots) {
      Window<T> windows[kSlots] = {};
#pragma unroll
      for (uint32_t slot = 0; slot < kSlots; ++slot) {
        if (step + slot < full_steps) windows[slot] = load(rows_ + first + uint64_t{step + slot} * teams.stride);
      }
      add(windows[0], skipped, kSize);
#pragma unroll
      for (int slot = 1; slot < kSlots; ++slot) add(windows[slot], 0, kSize);
      skipped = 0;
    }
    add(last_window, skipped, in_last_pack);
  }

  __device__ void poison() {
#pragma unroll
    for (A& total : totals_) total = not_a_number<A>();
  }

  // Adds up each team's sums into a row of its own. The whole block must call it.
  __device__ void fold(const Teams& teams, int count, int member, Sums<T> first_row) const {
    // What a team read before its first row is, at later steps, the end of the step before.
    const int place = threadIdx.x * kSize - lead_, wrapped = member == 0 ? lead_ : 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      shared_[padded(place + i + (i < wrapped ? teams.threads.value() * kSize : 0))] = totals_[i];
    }
    __syncthreads();
    teams.fold(shared_, count * tile_width_.value(), tile_width_.value(), 1, [&](int team, int column, A total) {
      if (column < columns_) first_row.set(int64_t{team} * width_ + column, total);
    });
  }

  // The same, but quicker, where rows are whole packs or packs are whole rows. A team with a null `row` writes nothing.
  __device__ void store_packs(const Teams& teams, int member, T* row) {
    struct alignas(16) Totals {
      A values[kSize];
    };
    Totals* others = reinterpret_cast<Totals*>(shared_) + threadIdx.x;
    const int packs_per_row = ceil_div(static_cast<unsigned>(tile_width_.value()), kSize);
    if (teams.threads.value() > packs_per_row) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) others->values[i] = totals_[i];
      __syncthreads();
    }
    if (!row || member * kSize >= columns_) return;
#pragma unroll 1
    for (int other = packs_per_row; other < teams.threads.value(); other += packs_per_row) {
      const Totals next = others[other];
#pragma unroll
      for (int i = 0; i < kSize; ++i) totals_[i] += next.values[i];
    }
    if (columns_ >= kSize) return Pack<T>::rounded(totals_).store(row + member * kSize);
#pragma unroll
    for (int half = kSize / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < kSize / 2; ++i) {
        if (i < half && half >= columns_) totals_[i] += totals_[i + half];
      }
    }
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      if (i < columns_) row[i] = narrow<T>(totals_[i]);
    }
  }

 private:
  __device__ static Window<T> load(const T* data) {
    Window<T> window{};
    if constexpr (kAligned) {
      window.low = Pack<T>::template load<Caching::kStreaming>(data);
    } else {
      window = Window<T>::template load<Caching::kStreaming>(data);
    }
    return window;
  }

  __device__ void add(const Window<T>& window, int first, int last) {
    const Pack<T> pack = kAligned ? window.low : window.cut();
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i >= first && i < last) totals_[i] += widen(pack.get(i));
    }
  }

  const T* rows_;
  int64_t size_;
  uint32_t width_, first_column_;
  Divisor<int> tile_width_;
  int columns_;
  A* shared_;
  A totals_[kSize] = {};
  int lead_ = 0;  // elements before its first row that the team started at
};

}  // namespace ort_ops::cuda
