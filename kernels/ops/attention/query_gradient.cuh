// Attention's gradient on tensor cores. One kernel owns queries and a second owns keys, and each recomputes the
// weights, so that every sum has one owner and a fixed order.
#pragma once

#include "ops/attention/query_block.cuh"

namespace ort_ops::attention {

// The first kernel leaves these for the second, for each query.
struct alignas(16) RowNumbers {
  float offset;  // log2 of the sum of exp(score), for a row without bias
  float delta;   // the weighted mean of the weights' gradients
  float peak, log_total;
};

struct RowNotes {
  RowNumbers* numbers;
  RowSpan* spans;
  int per_head;  // whole blocks of the first kernel
};

__device__ __forceinline__ float biased_exponent(float score, const RowNumbers& row) {
  return fmaf(score - row.peak, kLog2E, -row.log_total);
}

// Out's tile is needed only at the start, and so lies where the second step's will.
template <class L>
constexpr int kOutOffset = 2 * L::kOwnBytes + QueryBlock<L>::kSharedBytes / 2;
template <class L>
constexpr int kQueryGradientBytes = kOutOffset<L> + greater(L::kOwnBytes, QueryBlock<L>::kSharedBytes / 2);

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocks)
    query_gradient_tiles(const __grid_constant__ Backward<typename L::T> p, const Grid grid, const RowNotes notes) {
  ORT_OPS_NEEDS_AMPERE(L);
  extern __shared__ __align__(16) char shared[];
  constexpr int kOwn = QueryBlock<L>::kOwn;
  QueryBlock<L> block(p, grid, shared + 2 * L::kOwnBytes);
  start_tile<L, L::kRows>(shared, p.q, block.owner, block.first);
  start_tile<L, L::kRows>(shared + L::kOwnBytes, p.d_out, block.owner, block.first);
  start_tile<L, L::kRows>(shared + kOutOffset<L>, p.out, block.owner, block.first);

  RowNumbers rows[kOwn];
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    const float* stats = block.stats(p.stats, row_of(own));
    rows[own].peak = stats[0], rows[own].log_total = stats[1];
  }
  block.get_ready();
  const OwnRows<L> queries(shared), d_outs(shared + L::kOwnBytes);
  const unsigned first_note = block.plane() * notes.per_head + block.warp_first;
  if (lane_index() < L::kWarpRows) notes.spans[first_note + lane_index()] = block.span;
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    RowNumbers& row = rows[own];
    row.log_total = block.exists(row_of(own)) ? __log2f(p.divisor(row.log_total)) : INFINITY;
    row.delta = d_outs.dot_with_twin(shared + kOutOffset<L>, own);
    row.offset = fmaf(row.peak, kLog2E, row.log_total);
    if (lane_index() % 4 == 0) notes.numbers[first_note + row_of(own)] = row;
  }
  if (!p.d_q.data) return;
  __syncthreads();

  Sums<L> sums;
  block.walk([&](int key, const char* keys, const char* values) {
    const Marks<L> kept = block.kept(key);
    Scores<L> scores = queries.dot(keys), d_weights = d_outs.dot(values);
    kept.drop(p.dropout, d_weights);
    if (block.biased) {
      const Marks<L> blank = block.blanks(key);
      block.add_bias(scores, key, blank);
      scores.for_each([&](float& score, int own, int) {
        // Read again, to leave the registers to the common case.
        score = biased_exponent(score, notes.numbers[first_note + row_of(own)]);
      });
      if (p.mask.blanks) {
        d_weights.for_each([&](float& d, int own, int slot) { d = blank(own, slot) ? rows[own].delta : d; });
      }
    } else {
      scores.for_each([&](float& score, int own, int) { score = fmaf(score, p.scale * kLog2E, -rows[own].offset); });
      block.hide(scores, key);
    }
    scores.for_each([&](float& score, int own, int slot) {
      score = power_of_two(score) * (d_weights.at(own, slot) - rows[own].delta);
    });
    if (p.d_scores) block.write_scores(scores, key, p.d_scores);
    add_weighted<L>(sums, scores, keys);
  });
  sums.for_each([&](float& sum, int, int) { sum *= p.scale; });
  write_rows<L>(sums, shared, p.d_q, block.owner, block.warp_first);
}

}  // namespace ort_ops::attention
