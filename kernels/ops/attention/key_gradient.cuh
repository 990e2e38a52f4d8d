// The second kernel of attention's gradient, which makes dK and dV.
#pragma once

#include "ops/attention/query_gradient.cuh"

namespace ort_ops::attention {

// One step's queries.
template <class L>
struct QueryStep {
  char q[L::kStepBytes], d_out[L::kStepBytes];
  RowNumbers numbers[L::kStep];
  RowSpan spans[L::kStep];
};

template <class L>
Grid key_grid(const Problem<typename L::T>& p) {
  return {p.batch, p.kv_heads(), p.group, p.keys(), L::kRows};
}

template <class L>
struct KeyBlockMemory {
  char k[L::kOwnBytes], v[L::kOwnBytes];
  QueryStep<L> steps[2];
};

// The first and the last query, of any head in the group, that sees one of the block's keys. Also awaits the copies.
template <class L>
__device__ __forceinline__ int2 find_reach(const RowSpan* spans, int per_head, int group, int first) {
  int2 reach{per_head, -1};
  for (int member = 0; member < group; ++member, spans += per_head) {
#pragma unroll 4
    for (int query = threadIdx.x; query < per_head; query += L::kThreads) {
      const RowSpan span = spans[query];
      if (span.begin < first + L::kRows && span.end > first) reach = {min(reach.x, query), max(reach.y, query)};
    }
  }
  return widest<L>({warp_min(reach.x), warp_max(reach.y)});
}

// Adds a step's share to the gradients of the warp's keys, the first being `key`. Scores are transposed here.
template <class L>
__device__ __forceinline__ void add_query_step(const Backward<typename L::T>& p, const QueryStep<L>& step,
                                               const OwnRows<L>& keys, const OwnRows<L>& values, unsigned batch,
                                               unsigned head, int query, int key, Sums<L>& d_keys, Sums<L>& d_values) {
  const int key_count = p.keys(), key_end = min(key + L::kWarpRows, key_count);
  bool sees_any = false, begins_later = false, ends_sooner = false, biased = false;
#pragma unroll
  for (int row = 0; row < L::kStep; row += 32) {
    const RowSpan span = step.spans[(row + lane_index()) % L::kStep];
    sees_any |= span.begin < key_end && span.end > key, biased |= span.biased;
    begins_later |= span.begin > key, ends_sooner |= span.end < key_end;
  }
  if (!__any_sync(kAllLanes, sees_any && key < key_count)) return;

  Marks<L> kept;
  if (p.dropout.step) kept.draw(p.dropout, p.draw(batch, head, query, opaque(key)), 1, key_count);
  Scores<L> scores = keys.dot(step.q), d_weights = values.dot(step.d_out);
  kept.drop(p.dropout, d_weights);
  if (__any_sync(kAllLanes, biased)) {
    const int last = static_cast<int>(p.queries()) - 1 - query, stride = p.mask.query_step * key_count;
    const int64_t corner = p.mask.row(batch, head, query) * key_count;
    const auto place = [&, key = opaque(key)](int own, int slot) -> unsigned {
      return min(column_of(slot), last) * stride + min(key + row_of(own), key_count - 1);
    };
    const float* biases = p.mask.bias + corner;
    Marks<L> blank;
    if (p.mask.blanks) blank.mark([&](int own, int slot) { return p.mask.blanks[corner + place(own, slot)] != 0; });
    if (p.mask.blanks) {
      scores.for_each([&](float& score, int own, int slot) {
        score = blank(own, slot) ? 0 : score;
        d_weights.at(own, slot) = blank(own, slot) ? step.numbers[column_of(slot)].delta : d_weights.at(own, slot);
      });
    }
    scores.for_each([&](float& score, int own, int slot) {
      const float bias = __ldg(biases + place(own, slot));
      score = biased_exponent(fmaf(score, p.scale, bias), step.numbers[column_of(slot)]);
    });
  } else {
    scores.for_each([&](float& score, int, int slot) {
      score = fmaf(score, p.scale * kLog2E, -step.numbers[column_of(slot)].offset);
    });
    if (__any_sync(kAllLanes, begins_later)) {
      scores.for_each([&](float& x, int own, int slot) {
        x = key + row_of(own) < step.spans[column_of(slot)].begin ? -INFINITY : x;
      });
    }
    if (__any_sync(kAllLanes, ends_sooner)) {
      scores.for_each([&](float& x, int own, int slot) {
        x = key + row_of(own) < step.spans[column_of(slot)].end ? x : -INFINITY;
      });
    }
  }
  scores.for_each([&](float& score, int own, int slot) {
    score = power_of_two(score);
    d_weights.at(own, slot) = score * (d_weights.at(own, slot) - step.numbers[column_of(slot)].delta);
  });
  kept.drop(p.dropout, scores);
  add_weighted<L>(d_values, scores, step.d_out);
  add_weighted<L>(d_keys, d_weights, step.q);
}

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocks)
    key_gradient_tiles(const __grid_constant__ Backward<typename L::T> p, const Grid grid, const RowNotes notes) {
  ORT_OPS_NEEDS_AMPERE(L);
  extern __shared__ __align__(16) char shared[];
  auto& memory = *reinterpret_cast<KeyBlockMemory<L>*>(shared);
  Owner owner;
  const int first = grid.find(owner) * L::kRows, warp_first = first + warp_index() * L::kWarpRows;
  const unsigned batch = owner.batch, group = p.group;
  const auto first_note = [&](unsigned head) {
    return (batch * static_cast<unsigned>(p.heads) + head) * notes.per_head;
  };
  const auto start_step = [&](QueryStep<L>& step, unsigned head, int query) {
    start_tile<L, L::kStep>(step.q, p.q, {batch, head}, query);
    start_tile<L, L::kStep>(step.d_out, p.d_out, {batch, head}, query);
    if (const unsigned row = threadIdx.x; row < L::kStep) {
      start_copy(step.numbers + row, notes.numbers + (first_note(head) + query + row), true);
      start_copy(step.spans + row, notes.spans + (first_note(head) + query + row), true);
    }
  };

  // The walk starts with the last queries, which most likely see these keys, before the spans are known.
  unsigned head = owner.head * group;
  int query = (static_cast<int>(p.queries()) - 1) / L::kStep * L::kStep;
  start_tile<L, L::kRows>(memory.k, p.k, owner, first);
  start_tile<L, L::kRows>(memory.v, p.v, owner, first);
  start_step(memory.steps[0], head, query);
  const int2 reach = find_reach<L>(notes.spans + first_note(head), notes.per_head, group, first);
  const int lowest = reach.x / L::kStep * L::kStep, highest = min(reach.y / L::kStep * L::kStep, query);
  const OwnRows<L> keys(memory.k), values(memory.v);

  Sums<L> d_keys, d_values;
  for (int stage = 0; reach.y >= 0; stage ^= 1) {
    const int below = min(query - L::kStep, highest), next = below < lowest ? highest : below;
    const unsigned next_head = head + (below < lowest);
    const bool is_last = next_head == (owner.head + 1) * group;
    if (!is_last) start_step(memory.steps[stage ^ 1], next_head, next);
    add_query_step<L>(p, memory.steps[stage], keys, values, batch, head, query, warp_first, d_keys, d_values);
    if (is_last) break;
    head = next_head, query = next;
    finish_copies();
  }
  d_keys.for_each([&](float& sum, int, int) { sum *= p.scale; });
  if (p.d_k.data) write_rows<L>(d_keys, memory.k, p.d_k, owner, warp_first);
  if (p.d_v.data) write_rows<L>(d_values, memory.v, p.d_v, owner, warp_first);
}

}  // namespace ort_ops::attention
