#include "common/cuda/segment_tiles.cuh"

#include <cstdlib>
#include "common/cuda/pack.cuh"

namespace ort_ops::cuda {
namespace {

constexpr int kSlabWidth = 32, kMostBandSlabs = 8, kSearchThreads = 256;
constexpr int kRunMultiple = 8;  // makes every tile start at a whole pack

int bytes_of(ElementType type) { return type == ElementType::kFloat64 ? 8 : type == ElementType::kFloat32 ? 4 : 2; }

int slab_width(int64_t width) {
  if (width * kRunMultiple <= kMostTileThreads) return width;
  return ceil_div(width, ceil_div(width, kSlabWidth) * kPackSize<Float16>) * kPackSize<Float16>;
}

// A warp for each tile.
__global__ void prepare_tiles(Tiling plan, int64_t* first_sequences, int64_t* blank, int64_t words) {
  const int64_t thread = int64_t{blockIdx.x} * kSearchThreads + threadIdx.x, tile = thread / kWarpSize;
  for (int64_t i = thread; i < words; i += int64_t{gridDim.x} * kSearchThreads) blank[i] = -1;
  if (tile >= plan.tiles.value()) return;
  const int64_t found = tile == 0 ? 0 : find_sequence_as_warp(plan.segments, tile * plan.tile_rows);
  if (thread % kWarpSize == 0) first_sequences[tile] = found;
  if (thread == 0) first_sequences[plan.tiles.value()] = plan.segments.count;
}

}  // namespace

Tiling::Tiling(const Segments& segments, ElementType type, int run_rows, std::initializer_list<const void*> tensors)
    : segments(segments),
      type(type),
      pitch(slab_width(segments.width)),
      runs(kRunMultiple * greater(kSlabWidth / pitch.value(), 1)),
      threads(runs * pitch.value()),
      tile_rows(runs * run_rows),
      tile_of(tile_rows) {
  const int64_t tile_count = greater(ceil_div(segments.rows, tile_rows), 1);
  const int64_t slabs = ceil_div(segments.width, pitch.value()), bands = ceil_div(slabs, kMostBandSlabs);
  band_slabs = ceil_div(slabs, bands);
  jobs = element_count({tile_count, bands, band_slabs.value()});
  if (jobs >= INT32_MAX) fail("The tensors are too large for one CUDA launch.");
  tiles = tile_count;
  in_packs = slabs == 1 || segments.width * bytes_of(type) % 16 == 0;
  for (const void* tensor : tensors) in_packs &= is_aligned(tensor);
  ahead = getenv("SEG_AHEAD") ? atoi(getenv("SEG_AHEAD")) / band_slabs.value() : 0;
}

void Tiling::prepare(Cuda& call, int64_t* blank, int64_t words) {
  if (tiles.value() == 1) return;
  int64_t* found = call.scratch<int64_t>(tiles.value() + 1);
  const int64_t needed = greater(int64_t{tiles.value()} * kWarpSize, words / 8);
  call.launch(prepare_tiles, ceil_div(needed, kSearchThreads), kSearchThreads, *this, found, blank, words);
  first_sequences = found;
}

int Tiling::shared_bytes(int inputs) const {
  return inputs * tile_rows * pitch.value() * greater(bytes_of(type), 4) + tile_rows + 3 * runs;
}

}  // namespace ort_ops::cuda
