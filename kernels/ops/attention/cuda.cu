#include "ops/attention/operator.h"
#include "ops/attention/plain.cuh"
#include "ops/attention/tiled.cuh"
#include "plugin/registry.h"

namespace ort_ops::attention {

// Calls `run` with the tensor-core kernels for the problem's type, if there are any.
template <class T, class Run>
bool with_cores(const Problem<T>& p, const Run& run) {
  if constexpr (std::is_same_v<T, float>) {
    return p.tf32 ? run(Tiled<Tf32Core>{}) : run(Tiled<Tf32x3Core>{});
  } else if constexpr (std::is_same_v<T, double>) {
    return false;
  } else {
    return run(Tiled<HalfCore<T>>{});
  }
}

template <class T>
void attend(Cuda& call, const Forward<T>& p) {
  if (with_cores(p, [&](auto tiled) { return tiled.forward(call, p); })) return;
  const plain::Tiles tiles(p.batch, p.heads, p.queries(), p.v.size);
  call.launch(plain::attend_plainly<T>, tiles.count, plain::kThreads, p, tiles);
}

template <class T>
void attend_backward(Cuda& call, const Backward<T>& p) {
  if (with_cores(p, [&](auto tiled) { return tiled.backward(call, p); })) return;
  const int64_t rows = p.batch * p.heads * p.queries();
  auto* numbers = call.scratch<plain::RowNumbers<Wide<T>>>(rows);
  call.launch(plain::find_row_numbers<T>, ceil_div(rows, plain::kSide), plain::kThreads, p, numbers, rows);
  const plain::Tiles queries(p.d_q.data ? p.batch : 0, p.heads, p.queries(), p.q.size);
  const plain::Tiles keys(p.d_k.data || p.d_v.data ? p.batch : 0, p.kv_heads(), p.keys(), greater(p.k.size, p.v.size));
  if (const int64_t blocks = keys.count + queries.count) {
    call.launch(plain::differentiate_plainly<T>, blocks, plain::kThreads, p, numbers, keys, queries);
  }
}

constexpr int kSpanWarps = 4;  // one for each row

template <class T>
__global__ void find_row_spans(const MaskRows<T> mask) {
  const int64_t row = int64_t{blockIdx.x} * kSpanWarps + threadIdx.x / 32;
  if (row >= mask.rows) return;
  SpanFinder found;
#pragma unroll 4
  for (int64_t key = threadIdx.x % 32; key < mask.keys; key += 32) {
    found.add(key, widen(mask.bias[row * mask.keys + key]), mask.blanks && mask.blanks[row * mask.keys + key]);
  }
  found.begin = plain::across<32>(found.begin, [](int64_t a, int64_t b) { return lesser(a, b); });
  found.end = plain::across<32>(found.end, [](int64_t a, int64_t b) { return greater(a, b); });
  found.plain = plain::across<32>(found.plain, [](int64_t a, int64_t b) { return a + b; });
  found.seen = __any_sync(~0u, found.seen);
  if (threadIdx.x % 32 == 0) found.write(mask.keys, mask.spans + 3 * row);
}

template <class T>
void find_spans(Cuda& call, const MaskRows<T>& mask) {
  call.launch(find_row_spans<T>, ceil_div(mask.rows, kSpanWarps), 32 * kSpanWarps, mask);
}

static const Registration<Cuda, FusedAttention, FusedAttentionGrad, BiasedAttentionGrad, AttentionSpans> registration;

}  // namespace ort_ops::attention
