// A tile writes the sequences that lie within it, and a second kernel those that cross its edges.
#include "ops/sequence_pool/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"
#include "primitives/cuda/segment_staging.cuh"
#include "primitives/cuda/segment_summaries.cuh"

namespace ort_ops {
namespace cuda::ragged {
namespace {

constexpr int kTakeThreads = 256;

template <class A, class Summary>
__global__ void __maxnreg__(40) pool_tiles(const __grid_constant__ Tiling plan, SequencePooling pooling,
                                           Partials<Summary> partials, const void* x, void* out) {
  __shared__ RunScan<Summary, false> scan;
  const Tile<A, kRunRows<A>> tile(plan, blockIdx.x, 1);
  if (tile.early.columns <= 0) return;
  const bool valid = load_tile(tile, {x});

  // Each sequence's summary goes to its last row.
  const auto run = tile.my_run();
  Summary summary{};
  run.down([&](int, A value, A& slot, bool first, bool last) {
    summary = first ? Summary{value} : summary.with({value});
    if (last) slot = summary.value;
  });
  scan.fill(tile, run, {{}, summary});
  A& head = run[run.head_end()];
  if (!run.starts && tile.run > 0) head = scan.downs[tile.thread - tile.pitch()].with({head}).value;
  __syncthreads();
  if (!tile.has_column()) return;

  const uint32_t count = tile.endings();
  if (tile.run == plan.runs - 1) partials.tails[tile.place_in(tile.facts.index)] = scan.downs[tile.thread];
  if (tile.run == 0) {
    partials.heads[tile.place_in(tile.facts.index)] = {
        valid && count > 0 && tile.facts.top.is_crossed() ? tile.at(tile.bounds_of(0).end - 1) : not_a_number<A>()};
  }
  char* column = tile.elements().at(out, tile.place_in(tile.facts.top.sequence));
  const A fallback = valid ? pooling.pad_value : not_a_number<A>();
  const auto fetch = [&](uint32_t i) { return tile.bounds_of(i); };
  in_batches(tile.run, plan.runs, count, fetch, [&](uint32_t i, Bounds bounds) {
    A value = fallback;
    if (valid && bounds.begin != bounds.end) {
      value = tile.at(bounds.end - 1);
      if (pooling.divides()) value = pooling.divided(value, static_cast<uint32_t>(bounds.end) - bounds.begin);
    }
    tile.elements().store(value, column + i * plan.row_bytes);
  });
}

// After the blocks for long sequences, there is a thread for each column of each edge.
template <class A, class Summary>
__global__ void __launch_bounds__(kLongThreads)
    pool_across_edges(Tiling plan, SequencePooling pooling, Partials<Summary> partials, LongBlocks long_blocks,
                      Divisor<int64_t> width, void* out) {
  const auto store = [&](const Edge& edge, int64_t column, Summary summary) {
    const int64_t* offsets = plan.segments.offsets + edge.sequence;
    const A value = pooling.divides() ? pooling.divided(summary.value, offsets[1] - offsets[0]) : summary.value;
    const AnyFloat<A> elements{plan.type};
    elements.store(value, elements.at(out, edge.sequence * width.value() + column));
  };
  if (blockIdx.x < long_blocks.count) return summarise_long_sequence(plan, partials, long_blocks, store);
  const int64_t place = int64_t{blockIdx.x - long_blocks.count} * kLongThreads + threadIdx.x;
  int64_t tile = place;
  const int64_t column = width.split(tile);
  if (tile >= plan.tiles.value()) return;
  const Edge edge = plan.edges[tile];
  if (!edge.is_crossed() || edge.is_long() || edge.last_tile != tile) return;
  Summary summary = partials.heads[place];
  in_batches(
      edge.first_tile, 1, edge.last_tile, [&](uint32_t i) { return partials.tails[i * width.value() + column]; },
      [&](uint32_t, Summary tail) { summary = summary.with(tail); });
  store(edge, column, summary);
}

template <class Summary, class T>
void pool_by(Cuda& call, const Segments& segments, SequencePooling pooling, const T* x, T* out) {
  using A = Wide<T>;
  Tiling plan(segments, kElementType<T>, kRunRows<A>, {x});
  const int64_t size = plan.tiles.value() * segments.width;
  const Partials<Summary> partials{call.scratch<Summary>(size), call.scratch<Summary>(size)};
  plan.prepare(call);
  call.launch_with_shared(pool_tiles<A, Summary>, plan.jobs, plan.threads, plan.shared_bytes(1), plan, pooling,
                          partials, x, out);
  if (plan.tiles.value() == 1) return;
  const LongBlocks long_blocks(plan);
  call.launch(pool_across_edges<A, Summary>, long_blocks.count + ceil_div(size, kLongThreads), kLongThreads, plan,
              pooling, partials, long_blocks, segments.width, out);
}

// Values are only copied, so a unit is an element or a whole pack.
template <class Unit>
__global__ void take_one_row(Segments segments, SequencePooling pooling, Divisor<int64_t> width, Unit pad, Unit nan,
                             const Unit* x, Unit* out) {
  const int64_t index = int64_t{blockIdx.x} * kTakeThreads + threadIdx.x;
  int64_t sequence = index;
  const int64_t column = width.split(sequence);
  if (sequence >= segments.count) return;
  const uint64_t begin = segments.offsets[sequence], end = segments.offsets[sequence + 1];
  const bool valid = has_valid_ends(segments) & (begin <= end) & (end <= segments.rows);
  out[index] = !valid ? nan : begin == end ? pad : x[pooling.row_taken(begin, end) * width.value() + column];
}

template <class Unit, class T>
void take_in_units(Cuda& call, const Segments& segments, SequencePooling pooling, const T* x, T* out) {
  const auto filled = [](Wide<T> value) {
    T values[sizeof(Unit) / sizeof(T)];
    for (T& each : values) each = narrow<T>(value);
    Unit unit;
    memcpy(&unit, values, sizeof(Unit));
    return unit;
  };
  const int64_t width = segments.width * sizeof(T) / sizeof(Unit);
  call.launch(take_one_row<Unit>, ceil_div(segments.count * width, kTakeThreads), kTakeThreads, segments, pooling,
              width, filled(pooling.pad_value), filled(not_a_number<Wide<T>>()), reinterpret_cast<const Unit*>(x),
              reinterpret_cast<Unit*>(out));
}

// `sum_segments` adds whole packs in registers, which is quicker than tiles unless sequences have few bytes each.
bool suits_teams(const Segments& segments, int element_bytes) {
  const int64_t mean_rows = segments.rows / segments.count, row_bytes = segments.width * element_bytes;
  const bool in_halves = element_bytes == 2;
  return mean_rows >= 4096 || (row_bytes >= 64 && mean_rows >= 8) ||
         (in_halves && row_bytes >= 256 && row_bytes % 16 == 0);
}

}  // namespace
}  // namespace cuda::ragged

template <class T>
void pool(Cuda& call, const Segments& segments, SequencePooling pooling, const T* x, T* out) {
  using namespace cuda;
  using namespace cuda::ragged;
  if (pooling.is_plain_sum() && suits_teams(segments, sizeof(T))) return sum_segments(call, segments, x, out);
  auto method = pooling.mode == SequenceMode::kMax ? pool_by<Maximum<Wide<T>>, T> : pool_by<PartialSum<Wide<T>>, T>;
  if (pooling.takes_one_row()) {
    method = segments.width % kPackSize<T> == 0 && is_aligned(x) && is_aligned(out) ? take_in_units<uint4, T>
                                                                                    : take_in_units<T, T>;
  }
  method(call, segments, pooling, x, out);
}

#define INSTANTIATE(T) template void pool(Cuda&, const Segments&, SequencePooling, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

static const Registration<Cuda, SequencePool> registration;

}  // namespace ort_ops
