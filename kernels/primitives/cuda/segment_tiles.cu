#include "primitives/cuda/segment_tiles.cuh"

#include <cinttypes>

#include "primitives/cuda/pack.cuh"

namespace ort_ops::cuda::ragged {
namespace {

constexpr int kSlabWidth = 32, kMostBandSlabs = 8, kSearchThreads = 256;
constexpr int kJobsAhead = 64;   // about as many as start while memory answers
constexpr int kRunMultiple = 8;  // makes every tile start at a whole pack
constexpr int64_t kMostSequences = 4'000'000'000;

int bytes_of(ElementType type) { return type == ElementType::kFloat64 ? 8 : type == ElementType::kFloat32 ? 4 : 2; }

int slab_width(int64_t width) {
  if (width <= kMostTileThreads / kRunMultiple) return width;
  return ceil_div(width, ceil_div(width, kSlabWidth) * kPackSize<Float16>) * kPackSize<Float16>;
}

// A warp for each edge.
__global__ void find_edges(Tiling plan, Divisor<int64_t> tile_rows, Edge* edges, int64_t* blank, int64_t words) {
  const Segments& segments = plan.segments;
  const int64_t thread = int64_t{blockIdx.x} * kSearchThreads + threadIdx.x, tile = thread / kWarpSize;
#pragma unroll 1
  for (int64_t i = thread; i < words; i += int64_t{gridDim.x} * kSearchThreads) blank[i] = -1;
  if (tile > plan.tiles.value()) return;
  const bool valid = has_valid_ends(segments);
  Edge edge = Edge::uncrossed(tile == 0 ? 0 : segments.count, valid);
  if (tile > 0 && tile < plan.tiles.value() && segments.count > 0) {
    const int64_t row = tile * plan.tile_rows, sequence = find_sequence_as_warp(segments, row);
    const int64_t begin = segments.offsets[sequence], end = segments.offsets[sequence + 1];
    edge = Edge::uncrossed(sequence, valid && 0 <= begin && begin <= row && row < end && end <= segments.rows);
    if (edge.is_valid() && begin < row)
      edge.first_tile = tile_rows.quotient(begin), edge.last_tile = tile_rows.quotient(end - 1);
  }
  if (thread % kWarpSize == 0) edges[tile] = edge;
}

}  // namespace

Tiling::Tiling(const Segments& segments, ElementType type, int run_rows, std::initializer_list<const void*> tensors)
    : segments(segments),
      type(type),
      pitch(slab_width(segments.width)),
      runs(kRunMultiple * greater(kSlabWidth / pitch.value(), 1)),
      threads(runs * pitch.value()),
      tile_rows(runs * run_rows) {
  if (segments.count > kMostSequences) fail("On CUDA there can be at most %" PRId64 " sequences.", kMostSequences);
  const int64_t tile_count = greater(ceil_div(segments.rows, tile_rows), 1);
  const int64_t slabs = ceil_div(segments.width, pitch.value()), bands = ceil_div(slabs, kMostBandSlabs);
  band_slabs = ceil_div(slabs, bands);
  const int64_t job_count = element_count({tile_count, bands, band_slabs.value()});
  if (job_count >= INT32_MAX) fail("The tensors are too large for one CUDA launch.");
  tiles = tile_count, jobs = job_count;
  in_packs = slabs == 1 || segments.width * bytes_of(type) % sizeof(uint4) == 0;
  for (const void* tensor : tensors) in_packs &= is_aligned(tensor);
  row_bytes = segments.width * bytes_of(type), pack_step = runs * sizeof(uint4) * segments.width;
  tiles_ahead = kJobsAhead / band_slabs.value();
  bytes_ahead = tiles_ahead * tile_rows * row_bytes;
}

void Tiling::prepare(Cuda& call, int64_t* blank, int64_t words) {
  constexpr int kWordsPerThread = 8;
  if (tiles.value() == 1) return;
  Edge* found = call.scratch<Edge>(tiles.value() + 1);
  const int64_t needed = greater(int64_t{tiles.value() + 1} * kWarpSize, words / kWordsPerThread);
  call.launch(find_edges, ceil_div(needed, kSearchThreads), kSearchThreads, *this, tile_rows, found, blank, words);
  edges = found;
}

int Tiling::shared_bytes(int inputs) const {
  return inputs * tile_rows * pitch.value() * greater(bytes_of(type), 4) + tile_rows + 3 * runs;
}

}  // namespace ort_ops::cuda::ragged
