// Moves a tile between a tensor and shared memory: in packs where it can, and otherwise each thread its own run.
#pragma once

#include "primitives/cuda/segment_tiles.cuh"

namespace ort_ops::cuda::ragged {

constexpr int kHalfPackSize = kPackSize<Float16>;

struct alignas(16) WidenedPack {
  float values[kHalfPackSize];
};

// Calls `whole(slot, address)` for this thread's packs, with their places in the tile and in the tensor. For its other
// elements it calls `use(slot, address, fetch(slot, address))`.
template <class Tile, class Whole, class Fetch, class Use>
__device__ __forceinline__ void for_my_share(const Tile& tile, const TileFacts& facts, const void* tensor, Whole whole,
                                             Fetch fetch, Use use) {
  const Tiling& plan = tile.plan;
  const auto elements = tile.elements();
  const int64_t width = plan.segments.width;
  const int size = facts.rows * tile.pitch(), pack_size = elements.pack_size();
  int row, column, singles;
  if (plan.in_packs) {
    row = tile.thread * pack_size, column = plan.pitch.split(row);
    char* address = elements.at(tensor, facts.start + row * width + column);
    const int last = column < facts.columns ? size - pack_size : -1;
#pragma unroll 1
    for (int slot = tile.thread * pack_size; slot <= last;
         slot += plan.threads * pack_size, address += plan.pack_step) {
      whole(slot, address);
    }
    if (tile.thread >= (size & (pack_size - 1))) return;
    row = size - 1 - tile.thread, column = plan.pitch.split(row), singles = 1;
  } else {
    row = tile.run * Tile::kRows, column = tile.column;
    singles = column < facts.columns ? greater(lesser(facts.rows - row, Tile::kRows), 0) : 0;
  }
  const int slot = row * tile.pitch() + column;
  char* address = elements.at(tensor, facts.start + row * width + column);
  in_batches(
      0, 1, singles, [&](uint32_t i) { return fetch(slot + i * tile.pitch(), address + i * plan.row_bytes); },
      [&](uint32_t i, auto fetched) { use(slot + i * tile.pitch(), address + i * plan.row_bytes, fetched); });
}

// Loading takes two calls, so that other work can go between them. A barrier must follow.
template <class Tile, class A>
__device__ __forceinline__ void start_loading(const Tile& tile, const void* tensor, A* values) {
  const Tiling& plan = tile.plan;
  // One thread asks the cache for each 64 bytes of a later tile, but not of the last, which may be short.
  const bool looks_ahead = tile.thread % 4 == 0 && tile.early.index + 1 < plan.tiles.value() - plan.tiles_ahead;
#if __CUDA_ARCH__ >= 800
  const uint32_t base = __cvta_generic_to_shared(values);
#endif
  const auto start_copy = [&](int slot, const char* address) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(base + slot * uint32_t{sizeof(A)}), "l"(address)
                 : "memory");
#else
    *reinterpret_cast<uint4*>(values + slot) = __ldg(reinterpret_cast<const uint4*>(address));
#endif
    if (looks_ahead) prefetch(address + plan.bytes_ahead);
  };
  for_my_share(
      tile, tile.early, tensor, start_copy, [&](int, const char* address) { return tile.elements().load(address); },
      [&](int slot, const char*, Word<A> bits) { values[slot] = tile.elements().widened(bits); });
}

// A pack of a half type has arrived in the first half of its place, and is widened there.
template <class Tile, class A>
__device__ __forceinline__ void finish_loading(const Tile& tile, A* values) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  if (!tile.plan.in_packs || !tile.elements().is_half()) return;
  const int last = tile.early.rows * tile.pitch() - kHalfPackSize;
  tile.elements().with_half([&](auto half) {
#pragma unroll 1
    for (int slot = tile.thread * kHalfPackSize; slot <= last; slot += tile.plan.threads * kHalfPackSize) {
      const auto pack = bit_cast<Pack<decltype(half)>>(*reinterpret_cast<const uint4*>(values + slot));
      WidenedPack wide;
#pragma unroll
      for (int i = 0; i < kHalfPackSize; ++i) wide.values[i] = widen(pack.get(i));
      *reinterpret_cast<WidenedPack*>(values + slot) = wide;
    }
  });
}

// Loads each input into a tile of its own, marks the sequences, and returns whether the offsets are good.
template <int kInputs, class Tile>
__device__ __forceinline__ bool load_tile(const Tile& tile, const void* const (&inputs)[kInputs]) {
#pragma unroll
  for (int i = 0; i < kInputs; ++i) start_loading(tile, inputs[i], tile.values + i * tile.size());
  const bool valid = tile.mark();
#pragma unroll
  for (int i = 0; i < kInputs; ++i) finish_loading(tile, tile.values + i * tile.size());
  return __syncthreads_and(valid);
}

// For the whole block, once each thread has finished its run.
template <class Tile>
__device__ __forceinline__ void store_tile(const Tile& tile, void* tensor) {
  using A = typename Tile::A;
  __syncthreads();
  const auto store_pack = [&](int slot, char* address) {
    uint4 pack;
    if (tile.elements().is_half()) {
      const WidenedPack wide = *reinterpret_cast<const WidenedPack*>(tile.values + slot);
      tile.elements().with_half([&](auto half) { pack = bit_cast<uint4>(Pack<decltype(half)>::rounded(wide.values)); });
    } else {
      pack = *reinterpret_cast<const uint4*>(tile.values + slot);
    }
    __stcs(reinterpret_cast<uint4*>(address), pack);
  };
  for_my_share(
      tile, tile.facts, tensor, store_pack, [&](int slot, char*) { return tile.values[slot]; },
      [&](int, char* address, A value) { tile.elements().store(value, address); });
}

template <class Tile>
__device__ __forceinline__ void fill_tile(const Tile& tile, typename Tile::A value) {
#pragma unroll 1
  for (int i = tile.thread; i < tile.size(); i += tile.plan.threads) tile.values[i] = value;
}

}  // namespace ort_ops::cuda::ragged
