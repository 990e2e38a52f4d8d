// Attention on the CPU, in tiles of scores that stay in the cache. Half types are widened first.
#include <algorithm>

#include "ops/attention/cpu_tile.h"
#include "ops/attention/operator.h"
#include "ops/attention/wide_copies.h"
#include "plugin/registry.h"
#include "primitives/cpu/gemm.h"
#include "primitives/cpu/isa.h"
#include "primitives/exponential.h"

namespace ort_ops::attention {
namespace {

constexpr int kLanes = 8;

// Combines `term(i)` in an order that vectorises.
template <class A, class Term, class Combine>
A fold(int64_t count, A start, const Term& term, const Combine& combine) {
  A lanes[kLanes];
  std::fill_n(lanes, kLanes, start);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], term(i + lane));
  }
  for (; i < count; ++i) start = combine(start, term(i));
  for (A lane : lanes) start = combine(start, lane);
  return start;
}

template <class A, class Term>
A add_up(int64_t count, const Term& term) {
  return fold(count, A{0}, term, [](A a, A b) { return a + b; });
}

template <class A>
void clear(const Heads<A>& tensor, int64_t batch, int64_t head, int64_t first, int64_t rows) {
  for (int64_t row = first; tensor.data && row < first + rows; ++row)
    std::fill_n(tensor.at(batch, head, row), tensor.size, 0);
}

template <class A>
void attend_tile(const Forward<A>& p, int64_t batch, int64_t head, int64_t query) {
  Tile<A> tile(p, batch, head, query);
  A largest[kTileRows], total[kTileRows] = {};
  std::fill_n(largest, kTileRows, -INFINITY);
  clear(p.out, batch, head, query, tile.rows);
  const auto scale_out = [&](int row, A factor) {
    A* out = tile.of_queries(p.out, row);
    for (int64_t i = 0; i < p.out.size; ++i) out[i] *= factor;
  };
  while (tile.advance()) {
    for (int row = 0; row < tile.rows; ++row) {
      tile.finish(row);
      A* scores = tile.scores[row];
      const auto score = [&](int64_t i) { return scores[i]; };
      const A before = largest[row];
      largest[row] = fold(tile.keys, before, score, [](A a, A b) { return b > a ? b : a; });
      const A peak = peak_of(largest[row]);
      for (int64_t i = 0; i < tile.keys; ++i) scores[i] = exp_nonpositive(scores[i] - peak);
      if (total[row] != 0) {
        const A fade = exp_nonpositive(before - peak);
        total[row] *= fade, scale_out(row, fade);
      }
      total[row] += add_up<A>(tile.keys, score);
      tile.drop(row, scores);
    }
    A* out = tile.of_queries(p.out);
    cpu::gemm<A>({tile.rows, p.v.size, tile.keys}, {tile.scores[0], kTileKeys}, {tile.of_keys(p.v), p.v.stride},
                 {out, p.out.stride, out});
  }
  for (int row = 0; row < tile.rows; ++row) {
    p.gives_zeros(total[row]) ? clear(p.out, batch, head, query + row, 1) : scale_out(row, 1 / total[row]);
    if (!p.stats) continue;
    A* stats = p.stats + 2 * p.row(batch, head, query + row);
    stats[0] = peak_of(largest[row]), stats[1] = total[row];
  }
}

template <class A>
void differentiate_tile(const Backward<A>& p, int64_t batch, int64_t head, int64_t query) {
  Tile<A> tile(p, batch, head, query);
  alignas(64) A d_scores[kTileRows][kTileKeys];
  clear(p.d_q, batch, head, query, tile.rows);
  const cpu::Factor<A> d_out{tile.of_queries(p.d_out), p.d_out.stride};
  const auto add_to_keys = [&](const Heads<A>& to, const A* weights, cpu::Factor<A> rows) {
    if (!to.data) return;
    cpu::gemm<A>({tile.keys, to.size, tile.rows}, {weights, kTileKeys, true}, rows,
                 {tile.of_keys(to), to.stride, tile.of_keys(to)});
  };
  while (tile.advance()) {
    cpu::gemm<A>({tile.rows, tile.keys, p.v.size}, d_out, {tile.of_keys(p.v), p.v.stride, true},
                 {d_scores[0], kTileKeys});
    for (int row = 0; row < tile.rows; ++row) {
      tile.finish(row);
      const A *stats = p.stats + 2 * p.row(batch, head, query + row), peak = stats[0], share = 1 / p.divisor(stats[1]);
      const A *d_row = tile.of_queries(p.d_out, row), *out = tile.of_queries(p.out, row), scale = p.scale;
      const A delta = add_up<A>(p.out.size, [&](int64_t i) { return d_row[i] * out[i]; });
      A *weights = tile.scores[row], *d = d_scores[row];
      A undropped[kTileKeys];
      for (int64_t i = 0; i < tile.keys; ++i) weights[i] = undropped[i] = exp_nonpositive(weights[i] - peak) * share;
      tile.drop(row, weights, d);
      for (int64_t i = 0; i < tile.keys; ++i) d[i] = undropped[i] * (d[i] - delta);
      if (p.d_scores) std::copy_n(d, tile.keys, p.d_scores + p.row(batch, head, query + row) * p.keys() + tile.key);
      for (int64_t i = 0; i < tile.keys; ++i) d[i] *= scale;
      tile.clear_blanks(row, d);
    }
    add_to_keys(p.d_v, tile.scores[0], d_out);
    add_to_keys(p.d_k, d_scores[0], {tile.of_queries(p.q), p.q.stride});
    if (!p.d_q.data) continue;
    A* d_q = tile.of_queries(p.d_q);
    cpu::gemm<A>({tile.rows, p.q.size, tile.keys}, {d_scores[0], kTileKeys}, {tile.of_keys(p.k), p.k.stride},
                 {d_q, p.d_q.stride, d_q});
  }
}

// Elements of work, as `parallel_for` counts them, in the scores of some queries.
template <class A>
int64_t work_of(const Problem<A>& p, int64_t queries) {
  return 1 + queries * p.keys() * ceil_div(p.q.size + p.v.size, 16);
}

template <class A>
void attend_wide(Cpu& call, const Forward<A>& p) {
  const int64_t tiles = ceil_div(p.queries(), kTileRows);
  call.parallel_for(
      p.batch * p.heads * tiles, work_of(p, lesser(p.queries(), kTileRows)), [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          cpu::vectorized(
              [&] { attend_tile(p, task / tiles / p.heads, task / tiles % p.heads, task % tiles * kTileRows); });
        }
      });
}

// One task makes all that a head of K and V receives, so no two add to the same place.
template <class A>
void differentiate_wide(Cpu& call, const Backward<A>& p) {
  call.parallel_for(p.batch * p.kv_heads(), work_of(p, p.queries() * p.group), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / p.kv_heads(), kv_head = task % p.kv_heads();
      for (const Heads<A>& gradient : {p.d_k, p.d_v}) clear(gradient, batch, kv_head, 0, p.keys());
      for (int64_t head = kv_head * p.group; head < (kv_head + 1) * p.group; ++head) {
        for (int64_t query = 0; query < p.queries(); query += kTileRows) {
          cpu::vectorized([&] { differentiate_tile(p, batch, head, query); });
        }
      }
    }
  });
}

}  // namespace

template <class T>
void attend(Cpu& call, const Forward<T>& p) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    attend_wide(call, p);
  } else {
    const WideCopies copies{call, p.batch};
    const Forward<float> wide{copies.of(p), copies.like(p.out, p.heads), p.stats};
    attend_wide(call, wide);
    copies.write_back(wide.out, p.out);
  }
}

template <class T>
void attend_backward(Cpu& call, const Backward<T>& p) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    differentiate_wide(call, p);
  } else {
    const WideCopies copies{call, p.batch};
    const Backward<float> wide{copies.of(p),
                               copies.of(p.d_out, p.heads),
                               copies.of(p.out, p.heads),
                               p.stats,
                               copies.like(p.d_q, p.heads),
                               copies.like(p.d_k, p.kv_heads()),
                               copies.like(p.d_v, p.kv_heads()),
                               p.d_scores};
    differentiate_wide(call, wide);
    copies.write_back(wide.d_q, p.d_q);
    copies.write_back(wide.d_k, p.d_k);
    copies.write_back(wide.d_v, p.d_v);
  }
}

template <class T>
void find_spans(Cpu& call, const MaskRows<T>& mask) {
  call.parallel_for(mask.rows, mask.keys + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      SpanFinder found;
      for (int64_t key = 0, index = row * mask.keys; key < mask.keys; ++key, ++index) {
        found.add(key, widen(mask.bias[index]), mask.blanks && mask.blanks[index]);
      }
      found.write(mask.keys, mask.spans + 3 * row);
    }
  });
}

static const Registration<Cpu, FusedAttention, FusedAttentionGrad, BiasedAttentionGrad, AttentionSpans> registration;

}  // namespace ort_ops::attention
