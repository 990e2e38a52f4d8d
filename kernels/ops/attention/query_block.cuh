// What the two kernels that own queries share: their place, their spans, and the walk over the keys.
#pragma once

#include "ops/attention/tiles.cuh"

namespace ort_ops::attention {

struct alignas(16) RowSpan {
  int begin, end, biased;
};

template <class L>
class QueryBlock {
 public:
  using T = typename L::T;
  static constexpr int kOwn = 2 * L::kStrips;
  static constexpr int kSharedBytes = 4 * L::kStepBytes;  // K and V, of this step and the next

  static Grid grid(const Problem<T>& p) { return {p.batch, p.heads, p.group, p.queries(), L::kRows}; }

  // Under a causal mask the last queries have the most work, so they start first.
  __device__ __forceinline__ QueryBlock(const Problem<T>& p, const Grid& grid, char* shared) : p_(p), shared_(shared) {
    first = (grid.tiles - 1 - grid.find(owner)) * L::kRows;
    warp_first = first + warp_index() * L::kWarpRows;
    kv_head_ = grid.group.quotient(owner.head);
    span = {0, static_cast<int>(p.keys()), p.mask.bias != nullptr};
    if (p.mask.spans) {
      const int64_t* entry = p.mask.spans + 3 * int64_t{mask_row(lane_index() % L::kWarpRows)};
      span = {static_cast<int>(entry[0]), static_cast<int>(entry[1]), p.mask.bias && entry[2]};
    }
    start_step(0, 0);  // most likely needed, and it need not wait for the spans
  }

  // The query in a row of the warp. Rows past the end repeat the last.
  __device__ __forceinline__ int query(int row) const {
    return min(warp_first + row, static_cast<int>(p_.queries()) - 1);
  }
  __device__ __forceinline__ bool exists(int row) const { return warp_first + row < static_cast<int>(p_.queries()); }
  __device__ __forceinline__ unsigned plane() const {
    return owner.batch * static_cast<unsigned>(p_.heads) + owner.head;
  }

  template <class A>
  __device__ __forceinline__ A* stats(A* all, int row) const {
    return all + 2 * uint64_t{plane() * static_cast<unsigned>(p_.queries()) + query(row)};
  }

  // Waits for the spans and for the copies.
  __device__ __forceinline__ void get_ready() {
    span.end = min(max(span.end, 0), static_cast<int>(p_.keys())), span.begin = min(max(span.begin, 0), span.end);
    biased = __any_sync(kAllLanes, span.biased);
    any_ = {warp_min(span.begin), warp_max(exists(0) ? span.end : 0)};
    all_ = {warp_max(span.begin), warp_min(span.end)};
    block_ = widest<L>(any_);
    block_.x = block_.x / L::kStep * L::kStep;
  }

  // Calls `step(first key, K's tile, V's tile)` where the warp sees any key.
  template <class Step>
  __device__ __forceinline__ void walk(const Step& step) const {
    for (int key = 0, stage = 0;; stage ^= 1) {
      const int next = max(key + L::kStep, block_.x);
      if (next < block_.y) start_step(next, stage ^ 1);
      if (key < any_.y && key + L::kStep > any_.x) step(key, tile(stage, 0), tile(stage, 1));
      if (next >= block_.y) return;
      key = next;
      finish_copies();
    }
  }

  // Sets the entries outside each row's span to -inf.
  __device__ __forceinline__ void hide(Scores<L>& scores, int key) const {
    if (key < all_.x) hide_beyond<false>(scores, span.begin - key);
    if (key + L::kStep > all_.y) hide_beyond<true>(scores, span.end - key);
  }

  __device__ __forceinline__ Marks<L> blanks(int key) const {
    Marks<L> blank;
    if (!p_.mask.blanks) return blank;
    blank.mark([&](int own, int slot) {
      return key + column_of(slot) < p_.keys() && p_.mask.blanks[mask_index(row_of(own), key + column_of(slot))];
    });
    return blank;
  }

  __device__ __forceinline__ Marks<L> kept(int key) const {
    Marks<L> marks;
    if (p_.dropout.step)
      marks.draw(p_.dropout, p_.draw(owner.batch, owner.head, opaque(warp_first), key), p_.keys(), 1);
    return marks;
  }

  // Turns dot products into biased scores.
  __device__ __forceinline__ void add_bias(Scores<L>& scores, int key, Marks<L> blank) const {
    const int lane_key = key + column_of(0), keys_left = static_cast<int>(p_.keys()) - lane_key;
    const float* rows[kOwn];
#pragma unroll
    for (int own = 0; own < kOwn; ++own) rows[own] = p_.mask.bias + mask_index(opaque(row_of(own)), lane_key);
    if (p_.mask.blanks) scores.for_each([&](float& score, int own, int slot) { score = blank(own, slot) ? 0 : score; });
    scores.for_each([&](float& score, int own, int slot) {
      score = fmaf(score, p_.scale, past_first(slot) < keys_left ? __ldg(rows[own] + past_first(slot)) : -INFINITY);
    });
  }

  __device__ __forceinline__ void write_scores(Scores<L>& scores, int key, float* all) const {
    const int lane_key = key + column_of(0), keys = p_.keys();
    float* first = all + uint64_t{plane() * static_cast<unsigned>(p_.queries()) + opaque(warp_first)} * keys + lane_key;
    scores.for_each([&](float& score, int own, int slot) {
      if (exists(row_of(own)) && past_first(slot) < keys - lane_key)
        first[row_of(own) * keys + past_first(slot)] = score;
    });
  }

  Owner owner;
  int first, warp_first;
  RowSpan span;  // of the warp's row with this lane's number
  bool biased;   // in any row of the warp

 private:
  template <bool kIsEnd>
  __device__ __forceinline__ void hide_beyond(Scores<L>& scores, int bound) const {
    int bounds[kOwn];
#pragma unroll
    for (int own = 0; own < kOwn; ++own) bounds[own] = __shfl_sync(kAllLanes, bound, row_of(own)) - column_of(0);
    scores.for_each(
        [&](float& x, int own, int slot) { x = (past_first(slot) < bounds[own]) == kIsEnd ? x : -INFINITY; });
  }

  __device__ __forceinline__ char* tile(int stage, int which) const {
    return shared_ + (2 * stage + which) * L::kStepBytes;
  }

  __device__ __forceinline__ void start_step(int key, int stage) const {
    start_tile<L, L::kStep>(tile(stage, 0), p_.k, {owner.batch, kv_head_}, key);
    start_tile<L, L::kStep>(tile(stage, 1), p_.v, {owner.batch, kv_head_}, key);
  }

  __device__ __forceinline__ unsigned mask_row(int row) const {
    return p_.mask.row(owner.batch, owner.head, query(row));
  }

  __device__ __forceinline__ uint64_t mask_index(int row, int key) const {
    return uint64_t{mask_row(row)} * static_cast<unsigned>(p_.keys()) + key;
  }

  const Problem<T>& p_;
  char* shared_;
  unsigned kv_head_;
  // The keys that any row of the block sees, that any row of the warp does, and that all rows of the warp do.
  int2 block_, any_, all_;
};

}  // namespace ort_ops::attention
