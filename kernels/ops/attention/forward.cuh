// Attention on tensor cores. The softmax is taken step by step, so the scores never leave the registers.
#pragma once

#include "ops/attention/query_block.cuh"

namespace ort_ops::attention {

template <class L>
constexpr int kForwardBytes = L::kOwnBytes + QueryBlock<L>::kSharedBytes;

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocks)
    attend_tiles(const __grid_constant__ Forward<typename L::T> p, const Grid grid) {
  ORT_OPS_NEEDS_AMPERE(L);
  extern __shared__ __align__(16) char shared[];
  constexpr int kOwn = QueryBlock<L>::kOwn;
  QueryBlock<L> block(p, grid, shared + L::kOwnBytes);
  start_tile<L, L::kRows>(shared, p.q, block.owner, block.first);
  block.get_ready();
  const OwnRows<L> queries(shared);

  Sums<L> sums;
  float largest[kOwn], total[kOwn] = {};
#pragma unroll
  for (float& each : largest) each = -INFINITY;
  // Without a bias, scaling waits for the instruction that subtracts the peak.
  const float scale = block.biased ? 1 : p.scale;

  block.walk([&](int key, const char* keys, const char* values) {
    const Marks<L> kept = block.kept(key);
    Scores<L> scores = queries.dot(keys);
    block.biased ? block.add_bias(scores, key, block.blanks(key)) : block.hide(scores, key);

    float peak[kOwn] = {}, fade[kOwn];
    scores.for_each([&](float score, int own, int slot) { peak[own] = slot ? fmaxf(peak[own], score) : score; });
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const float before = largest[own];
      largest[own] = fmaxf(before, row_max(peak[own]) * scale);
      peak[own] = peak_of(largest[own]);
      fade[own] = power_of_two((before - peak[own]) * kLog2E);
      total[own] *= fade[own];
    }
    sums.for_each([&](float& sum, int own, int) { sum *= fade[own]; });
    // The peak may be the lowest float, which no product survives.
    if (block.biased) scores.for_each([&](float& score, int own, int) { score -= peak[own]; });
    scores.for_each([&](float& score, int own, int) {
      score = power_of_two(fmaf(score, scale * kLog2E, block.biased ? 0 : peak[own] * -kLog2E));
      total[own] += score;
    });
#pragma unroll
    for (float& each : total) each = __int_as_float(opaque(__float_as_int(each)));  // or dropout copies every score
    kept.drop(p.dropout, scores);
    add_weighted<L>(sums, scores, values);
  });

  float share[kOwn];
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    total[own] = row_sum(total[own]);
    share[own] = __fdividef(1, total[own]);
    if (p.stats && block.exists(row_of(own)) && lane_index() % 4 < 2) {
      block.stats(p.stats, row_of(own))[lane_index() % 2] = lane_index() % 2 ? total[own] : peak_of(largest[own]);
    }
  }
  sums.for_each([&](float& sum, int own, int) { sum = p.gives_zeros(total[own]) ? 0 : sum * share[own]; });
  write_rows<L>(sums, shared, p.out, block.owner, block.warp_first);
}

}  // namespace ort_ops::attention
