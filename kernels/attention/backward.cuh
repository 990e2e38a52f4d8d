// Attention's gradient on tensor cores. One kernel owns queries and a second owns keys, and each recomputes the
// weights, so that every sum has one owner and a fixed order.
#pragma once

#include "attention/query_block.cuh"

namespace ort_ops::attention {

// The first kernel leaves these for the second, for each query.
struct alignas(16) RowNumbers {
  float offset;  // log2 of the sum of exp(score), for a row without bias
  float delta;   // the weighted mean of the weights' gradients
  float peak, log_total;
};

struct alignas(16) RowSpan {
  int begin, end, biased;
};

struct RowNotes {
  RowNumbers* numbers;
  RowSpan* spans;
  int per_head;  // whole blocks of the first kernel
};

__device__ __forceinline__ float biased_exponent(float score, const RowNumbers& row) {
  return fmaf(score - row.peak, kLog2E, -row.log_total);
}

// The dot product of two rows, by the four lanes that share them.
template <class L>
__device__ __forceinline__ float row_dot(const typename L::T* a, const typename L::T* b, int size) {
  struct Chunk {
    typename L::T values[L::kPerChunk];
  };
  float sum = 0;
#pragma unroll
  for (int chunk = 0; chunk < L::kChunks; chunk += 4) {
    const int column = (chunk + lane_index() % 4) * L::kPerChunk;
    const auto load = [&](const typename L::T* row) {
      return bit_cast<Chunk>(column < size ? *reinterpret_cast<const uint4*>(row + column) : uint4{});
    };
    const Chunk x = load(a), y = load(b);
#pragma unroll
    for (int i = 0; i < L::kPerChunk; ++i) sum = fmaf(widen(x.values[i]), widen(y.values[i]), sum);
  }
  return row_sum(sum);
}

template <class L>
constexpr int kQueryGradientBytes = 2 * L::kOwnBytes + QueryBlock<L>::kSharedBytes;

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocks)
    query_gradient_tiles(const __grid_constant__ Backward<typename L::T> p, const RowNotes notes) {
  extern __shared__ __align__(16) char shared[];
  constexpr int kOwn = QueryBlock<L>::kOwn;
  QueryBlock<L> block(p, shared + 2 * L::kOwnBytes);
  const unsigned batch = block.batch, head = block.head;
  start_tile<L, L::kRows>(shared, p.q, p.q.at(batch, head), block.first);
  start_tile<L, L::kRows>(shared + L::kOwnBytes, p.d_out, p.d_out.at(batch, head), block.first);

  RowNumbers rows[kOwn];
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    const int query = block.query(own);
    const float* stats = p.stats + 2 * p.row(batch, head, query);
    RowNumbers& row = rows[own];
    row.peak = stats[0], row.log_total = stats[1];
    row.delta = row_dot<L>(p.d_out.at(batch, head, query), p.out.at(batch, head, query), p.out.size);
  }
  block.read_spans();
#pragma unroll
  for (int own = 0; own < kOwn; ++own) {
    RowNumbers& row = rows[own];
    row.log_total = block.exists(own) ? __log2f(p.divisor(row.log_total)) : INFINITY;
    row.offset = fmaf(row.peak, kLog2E, row.log_total);
    const int64_t note = (batch * p.heads + head) * notes.per_head + block.warp_first + row_of(own);
    if (lane_index() % 4 == 0) notes.numbers[note] = row;
    if (lane_index() % 4 == 1) notes.spans[note] = {block.begin[own], block.end[own], block.biased};
  }
  finish_copies();
  if (!p.d_q.data) return;
  const OwnRows<L> queries(shared), d_outs(shared + L::kOwnBytes);

  Sums<L> sums;
  block.walk([&](int key, const char* keys, const char* values) {
    Scores<L> scores = queries.dot(keys), d_weights = d_outs.dot(values);
    block.drop(d_weights, key);
    if (block.biased) {
      const Marks<L> blank = block.blanks(key);
      block.add_bias(scores, key, blank);
      scores.for_each([&](float& score, int own, int) { score = biased_exponent(score, rows[own]); });
      if (blank.bits) {
        d_weights.for_each([&](float& d, int own, int slot) { d = blank(own, slot) ? rows[own].delta : d; });
      }
    } else {
      scores.for_each([&](float& score, int own, int) { score = fmaf(score, p.scale * kLog2E, -rows[own].offset); });
      block.hide(scores, key);
    }
    scores.for_each([&](float& score, int own, int slot) {
      score = power_of_two(score) * (d_weights.at(own, slot) - rows[own].delta);
    });
    add_weighted<L>(sums, scores, keys);
  });
  sums.for_each([&](float& sum, int, int) { sum *= p.scale; });
  write_rows<L>(sums, shared, p.d_q, p.d_q.at(batch, head), block.warp_first);
}

// One step's queries.
template <class L>
struct QueryStep {
  char q[L::kStepBytes], d_out[L::kStepBytes];
  RowNumbers numbers[L::kStep];
  RowSpan spans[L::kStep];
};

template <class L>
struct KeyBlockMemory {
  char k[L::kOwnBytes], v[L::kOwnBytes];
  QueryStep<L> steps[2];
  int2 reach[L::kWarps];
};

// The first and the last query, of any head in the group, that sees one of the block's keys. Also awaits the copies.
template <class L>
__device__ __forceinline__ int2 find_reach(KeyBlockMemory<L>& memory, const RowSpan* spans, int per_head, int group,
                                           int first) {
  int2 reach{per_head, -1};
  for (int member = 0; member < group; ++member, spans += per_head) {
#pragma unroll 4
    for (int query = threadIdx.x; query < per_head; query += L::kThreads) {
      const RowSpan span = spans[query];
      if (span.begin < first + L::kRows && span.end > first) reach = {min(reach.x, query), max(reach.y, query)};
    }
  }
  reach = {warp_min(reach.x), warp_max(reach.y)};
  if (lane_index() == 0) memory.reach[warp_index()] = reach;
  finish_copies();
#pragma unroll
  for (const int2& other : memory.reach) reach = {min(reach.x, other.x), max(reach.y, other.y)};
  return reach;
}

// Adds a step's share to the gradients of the warp's keys, the first being `key`. Scores are transposed here.
template <class L>
__device__ __forceinline__ void add_query_step(const Backward<typename L::T>& p, const QueryStep<L>& step,
                                               const OwnRows<L>& keys, const OwnRows<L>& values, unsigned batch,
                                               unsigned head, int query, int key, Sums<L>& d_keys, Sums<L>& d_values) {
  const int key_count = p.keys(), key_end = min(key + L::kWarpRows, key_count);
  bool sees_any = false, sees_all = true, biased = false;
#pragma unroll
  for (int row = 0; row < L::kStep; row += 32) {
    const RowSpan span = step.spans[(row + lane_index()) % L::kStep];
    sees_any |= span.begin < key_end && span.end > key, sees_all &= span.begin <= key && span.end >= key_end;
    biased |= span.biased;
  }
  if (!__any_sync(kAllLanes, sees_any)) return;

  Marks<L> kept;
  if (p.dropout.step) kept.draw(p.dropout, p.draw(batch, head, query, opaque(key)), 1, key_count);
  Scores<L> scores = keys.dot(step.q), d_weights = values.dot(step.d_out);
  if (p.dropout.step) kept.drop(p.dropout, d_weights);
  if (__any_sync(kAllLanes, biased)) {
    const int last = static_cast<int>(p.queries()) - 1 - query, stride = p.mask.query_step * key_count;
    const int64_t corner = p.mask.row(batch, head, query) * key_count;
    const auto place = [&, key = opaque(key)](int own, int slot) {
      return min(column_of(slot), last) * stride + min(key + row_of(own), key_count - 1);
    };
    Marks<L> blank;
    if (p.mask.blanks) blank.mark([&](int own, int slot) { return p.mask.blanks[corner + place(own, slot)] != 0; });
    if (blank.bits) {
      scores.for_each([&](float& score, int own, int slot) {
        score = blank(own, slot) ? 0 : score;
        d_weights.at(own, slot) = blank(own, slot) ? step.numbers[column_of(slot)].delta : d_weights.at(own, slot);
      });
    }
    scores.for_each([&](float& score, int own, int slot) {
      const float bias = __ldg(p.mask.bias + corner + place(own, slot));
      score = biased_exponent(fmaf(score, p.scale, bias), step.numbers[column_of(slot)]);
    });
  } else {
    scores.for_each([&](float& score, int, int slot) {
      score = fmaf(score, p.scale * kLog2E, -step.numbers[column_of(slot)].offset);
    });
    if (!__all_sync(kAllLanes, sees_all)) {
      scores.for_each([&](float& score, int own, int slot) {
        const RowSpan span = step.spans[column_of(slot)];
        score = static_cast<unsigned>(key + row_of(own) - span.begin) < span.end - span.begin ? score : -INFINITY;
      });
    }
  }
  scores.for_each([&](float& score, int own, int slot) {
    score = power_of_two(score);
    d_weights.at(own, slot) = score * (d_weights.at(own, slot) - step.numbers[column_of(slot)].delta);
  });
  if (p.dropout.step) kept.drop(p.dropout, scores);
  add_weighted<L>(d_values, scores, step.d_out);
  add_weighted<L>(d_keys, d_weights, step.q);
}

template <class L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocks)
    key_gradient_tiles(const __grid_constant__ Backward<typename L::T> p, const RowNotes notes) {
  extern __shared__ __align__(16) char shared[];
  auto& memory = *reinterpret_cast<KeyBlockMemory<L>*>(shared);
  const unsigned group = p.group, kv_heads = static_cast<unsigned>(p.heads) / group, all_heads = p.batch * kv_heads;
  const unsigned batch = blockIdx.x % all_heads / kv_heads, kv_head = blockIdx.x % all_heads % kv_heads;
  const int first = blockIdx.x / all_heads * L::kRows, warp_first = first + warp_index() * L::kWarpRows;
  const auto first_note = [&](unsigned head) { return (batch * p.heads + head) * notes.per_head; };
  const auto start_step = [&](QueryStep<L>& step, unsigned head, int query) {
    start_tile<L, L::kStep>(step.q, p.q, p.q.at(batch, head), query);
    start_tile<L, L::kStep>(step.d_out, p.d_out, p.d_out.at(batch, head), query);
    if (const int row = threadIdx.x; row < L::kStep) {
      start_copy(step.numbers + row, notes.numbers + first_note(head) + query + row, true);
      start_copy(step.spans + row, notes.spans + first_note(head) + query + row, true);
    }
  };

  // The walk starts with the last queries, which most likely see these keys, before the spans are known.
  unsigned head = kv_head * group;
  int query = (static_cast<int>(p.queries()) - 1) / L::kStep * L::kStep;
  start_tile<L, L::kRows>(memory.k, p.k, p.k.at(batch, kv_head), first);
  start_tile<L, L::kRows>(memory.v, p.v, p.v.at(batch, kv_head), first);
  start_step(memory.steps[0], head, query);
  const int2 reach = find_reach<L>(memory, notes.spans + first_note(head), notes.per_head, group, first);
  const int lowest = reach.x / L::kStep * L::kStep, highest = min(reach.y / L::kStep * L::kStep, query);
  const OwnRows<L> keys(memory.k), values(memory.v);

  Sums<L> d_keys, d_values;
  for (int stage = 0; reach.y >= 0; stage ^= 1) {
    const int below = min(query - L::kStep, highest), next = below < lowest ? highest : below;
    const unsigned next_head = head + (below < lowest);
    const bool is_last = next_head == (kv_head + 1) * group;
    if (!is_last) start_step(memory.steps[stage ^ 1], next_head, next);
    add_query_step<L>(p, memory.steps[stage], keys, values, batch, head, query, warp_first, d_keys, d_values);
    if (is_last) break;
    head = next_head, query = next;
    finish_copies();
  }
  d_keys.for_each([&](float& sum, int, int) { sum *= p.scale; });
  if (p.d_k.data) write_rows<L>(d_keys, memory.k, p.d_k, p.d_k.at(batch, kv_head), warp_first);
  if (p.d_v.data) write_rows<L>(d_values, memory.v, p.d_v, p.d_v.at(batch, kv_head), warp_first);
}

}  // namespace ort_ops::attention
