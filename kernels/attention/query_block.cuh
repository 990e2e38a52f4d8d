// What the two kernels that own queries share: their place, their spans, and the walk over the keys.
#pragma once

#include "attention/tiles.cuh"

namespace ort_ops::attention {

template <class L>
class QueryBlock {
 public:
  using T = typename L::T;
  static constexpr int kOwn = 2 * L::kStrips;
  static constexpr int kSharedBytes = 4 * L::kStepBytes;  // K and V, of this step and the next

  static int64_t count(const Problem<T>& p) { return p.batch * p.heads * ceil_div(p.queries(), L::kRows); }

  // Under a causal mask the last queries have the most work, so they start first.
  __device__ __forceinline__ QueryBlock(const Problem<T>& p, char* shared) : p_(p), shared_(shared) {
    const unsigned heads = p.heads, all_heads = p.batch * heads, later = blockIdx.x / all_heads;
    batch = blockIdx.x % all_heads / heads, head = blockIdx.x % all_heads % heads;
    first = (ceil_div(static_cast<int>(p.queries()), L::kRows) - 1 - later) * L::kRows;
    warp_first = first + warp_index() * L::kWarpRows;
    const unsigned kv_head = head / static_cast<unsigned>(p.group);
    k_ = p.k.at(batch, kv_head), v_ = p.v.at(batch, kv_head);
    start_step(0, 0);  // most likely needed, and it need not wait for the spans
  }

  // A row past the end repeats the last.
  __device__ __forceinline__ int query(int own) const { return clamped(warp_first + row_of(own)); }
  __device__ __forceinline__ bool exists(int own) const { return warp_first + row_of(own) < p_.queries(); }

  __device__ __forceinline__ void read_spans() {
    const int keys = p_.keys();
    block_begin_ = any_begin_ = all_end_ = keys;
#pragma unroll
    for (int row = 0; row < L::kRows; row += 32) {
      const Span span = span_of(clamped(first + row + lane_index()));
      block_begin_ = min(block_begin_, static_cast<int>(span.begin));
      block_end_ = max(block_end_, static_cast<int>(span.end));
    }
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const Span span = span_of(query(own));
      begin[own] = span.begin, end[own] = span.end, biased |= span.biased;
      any_begin_ = min(any_begin_, begin[own]), any_end_ = max(any_end_, end[own]);
      all_begin_ = max(all_begin_, begin[own]), all_end_ = min(all_end_, end[own]);
    }
    block_begin_ = warp_min(block_begin_) / L::kStep * L::kStep, block_end_ = warp_max(block_end_);
    any_begin_ = warp_min(any_begin_), any_end_ = warp_max(any_end_);
    all_begin_ = warp_max(all_begin_), all_end_ = warp_min(all_end_);
    biased = __any_sync(kAllLanes, biased);
  }

  // Calls `step(first key, K's tile, V's tile)` where the warp sees any key. The first step's tiles must have arrived.
  template <class Step>
  __device__ __forceinline__ void walk(const Step& step) const {
    for (int key = 0, stage = 0;; stage ^= 1) {
      const int next = max(key + L::kStep, block_begin_);
      if (next < block_end_) start_step(next, stage ^ 1);
      if (key < any_end_ && key + L::kStep > any_begin_) step(key, tile(stage, 0), tile(stage, 1));
      if (next >= block_end_) return;
      key = next;
      finish_copies();
    }
  }

  // Sets the entries outside each row's span to -inf.
  __device__ __forceinline__ void hide(Scores<L>& scores, int key) const {
    if (key >= all_begin_ && key + L::kStep <= all_end_) return;
    scores.for_each([&](float& score, int own, int slot) {
      const unsigned place = key + column_of(slot) - begin[own];
      if (place >= static_cast<unsigned>(end[own] - begin[own])) score = -INFINITY;
    });
  }

  __device__ __forceinline__ Marks<L> blanks(int key) const {
    Marks<L> blank;
    if (!p_.mask.blanks) return blank;
    blank.mark([&](int own, int slot) {
      return key + column_of(slot) < p_.keys() && p_.mask.blanks[mask_index(own, key + column_of(slot))];
    });
    return blank;
  }

  __device__ __forceinline__ void drop(Scores<L>& scores, int key) const {
    if (!p_.dropout.step) return;
    Marks<L> kept;
    kept.draw(p_.dropout, p_.draw(batch, head, opaque(warp_first), key), p_.keys(), 1);
    kept.drop(p_.dropout, scores);
  }

  // Turns dot products into biased scores.
  __device__ __forceinline__ void add_bias(Scores<L>& scores, int key, Marks<L> blank) const {
    const int lane_key = key + column_of(0), keys_left = static_cast<int>(p_.keys()) - lane_key;
    const float* rows[kOwn];
#pragma unroll
    for (int own = 0; own < kOwn; ++own) rows[own] = p_.mask.bias + mask_index(opaque(own), lane_key);
    if (blank.bits) scores.for_each([&](float& score, int own, int slot) { score = blank(own, slot) ? 0 : score; });
    scores.for_each([&](float& score, int own, int slot) {
      const int further = slot / 2 * 8 + slot % 2;
      score = fmaf(score, p_.scale, further < keys_left ? __ldg(rows[own] + further) : -INFINITY);
    });
  }

  unsigned batch, head;
  int first, warp_first, begin[kOwn], end[kOwn];
  bool biased = false;  // in any row of the warp

 private:
  __device__ __forceinline__ int clamped(int row) const { return min(row, static_cast<int>(p_.queries()) - 1); }
  __device__ __forceinline__ Span span_of(int row) const {
    return p_.mask.span(p_.mask.row(batch, head, row), p_.keys());
  }
  __device__ __forceinline__ char* tile(int stage, int which) const {
    return shared_ + (2 * stage + which) * L::kStepBytes;
  }

  __device__ __forceinline__ void start_step(int key, int stage) const {
    start_tile<L, L::kStep>(tile(stage, 0), p_.k, k_, key);
    start_tile<L, L::kStep>(tile(stage, 1), p_.v, v_, key);
  }

  __device__ __forceinline__ int64_t mask_index(int own, int key) const {
    return p_.mask.row(batch, head, query(own)) * p_.keys() + key;
  }

  const Problem<T>& p_;
  char* shared_;
  const T *k_, *v_;
  // The keys that any row of the block sees, that any row of the warp does, and that all rows of the warp do.
  int block_begin_, block_end_ = 0, any_begin_, any_end_ = 0, all_begin_ = 0, all_end_;
};

}  // namespace ort_ops::attention
