// Moves a tile between a tensor and shared memory: in packs where it can, and otherwise each thread its own run.
#pragma once

#include "common/cuda/pack.cuh"
#include "common/cuda/segment_tiles.cuh"

namespace ort_ops::cuda::ragged {

template <class T>
struct alignas(16) WidePack {
  Wide<T> values[kPackSize<T>];
};

// Calls `whole(slot, address)` for this thread's packs, with their places in the tile and in the tensor. For its other
// elements it calls `use(slot, address, fetch(slot, address))`.
template <class T, class Tile, class Whole, class Fetch, class Use>
__device__ __forceinline__ void for_my_share(const Tile& tile, const TileFacts& facts, T* tensor, Whole whole,
                                             Fetch fetch, Use use) {
  constexpr int kSize = kPackSize<T>;
  const Tiling& plan = tile.plan;
  const int64_t width = plan.segments.width;
  const int size = facts.rows * tile.pitch();
  tensor += facts.start;
  int row, column, singles;
  if (plan.in_packs) {
    row = tile.thread * kSize, column = plan.pitch.split(row);
    T* address = tensor + row * width + column;
    const int64_t step = plan.runs * kSize * width;
    const int end = column < facts.columns ? size : 0;
#pragma unroll 1
    for (int slot = tile.thread * kSize; slot + kSize <= end; slot += plan.threads * kSize, address += step) {
      whole(slot, address);
    }
    if (tile.thread >= size % unsigned{kSize}) return;
    row = size - 1 - tile.thread, column = plan.pitch.split(row), singles = 1;
  } else {
    row = tile.run * Tile::kRows, column = tile.column;
    singles = column < facts.columns ? greater(lesser(facts.rows - row, Tile::kRows), 0) : 0;
  }
  const int slot = row * tile.pitch() + column;
  tensor += row * width + column;
  in_batches(
      0, 1, singles, [&](uint32_t i) { return fetch(slot + i * tile.pitch(), tensor + i * width); },
      [&](uint32_t i, auto fetched) { use(slot + i * tile.pitch(), tensor + i * width, fetched); });
}

// Starts copies of packs into shared memory.
template <class A>
struct PackCopier {
  A* values;
#if __CUDA_ARCH__ >= 800
  uint32_t base = __cvta_generic_to_shared(values);

  __device__ void operator()(int slot, const void* from) const {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(base + slot * uint32_t{sizeof(A)}), "l"(from)
                 : "memory");
  }
#else
  __device__ void operator()(int slot, const void* from) const {
    *reinterpret_cast<uint4*>(values + slot) = __ldg(static_cast<const uint4*>(from));
  }
#endif
};

// Loading takes two calls, so that other work can go between them. A barrier must follow.
template <class Tile, class A>
__device__ __forceinline__ void start_loading(const Tile& tile, const void* tensor, A* values) {
  with_type<A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    const PackCopier<A> copier{values};
    // One thread asks for each 64 bytes, and never of the last tile, which may be short.
    const bool looks_ahead =
        tile.plan.ahead && tile.thread % 4 == 0 && tile.early.index + tile.plan.ahead + 1 < tile.plan.tiles.value();
    const int64_t ahead = int64_t{tile.plan.ahead} * tile.plan.tile_rows * tile.plan.segments.width;
    for_my_share(
        tile, tile.early, static_cast<const T*>(tensor),
        [&](int slot, const T* address) {
          copier(slot, address);
          if (looks_ahead) prefetch(address + ahead);
        },
        [](int, const T* address) { return *address; },
        [&](int slot, const T*, T value) { values[slot] = widen(value); });
  });
}

// A pack of a half type has arrived in the first half of its place, and is widened there.
template <class Tile, class A>
__device__ __forceinline__ void finish_loading(const Tile& tile, A* values) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  if (!tile.plan.in_packs) return;
  with_type<A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    constexpr int kSize = kPackSize<T>;
    if constexpr (sizeof(T) == 2) {
#pragma unroll 1
      for (int slot = tile.thread * kSize; slot + kSize <= tile.early.rows * tile.pitch();
           slot += tile.plan.threads * kSize) {
        const auto pack = bit_cast<Pack<T>>(*reinterpret_cast<const uint4*>(values + slot));
        WidePack<T> wide;
#pragma unroll
        for (int k = 0; k < kSize; ++k) wide.values[k] = widen(pack.get(k));
        *reinterpret_cast<WidePack<T>*>(values + slot) = wide;
      }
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
  with_type<A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    const auto store_pack = [&](int slot, T* address) {
      const WidePack<T> wide = *reinterpret_cast<const WidePack<T>*>(tile.values + slot);
      Pack<T>::rounded(wide.values).template store<Caching::kStreaming>(address);
    };
    for_my_share(
        tile, tile.facts, static_cast<T*>(tensor), store_pack, [&](int slot, T*) { return tile.values[slot]; },
        [](int, T* address, A value) { *address = narrow<T>(value); });
  });
}

// What bad offsets give.
template <class Tile>
__device__ __forceinline__ void fill_with_nan(const Tile& tile) {
#pragma unroll 1
  for (int i = tile.thread; i < tile.size(); i += tile.plan.threads) tile.values[i] = not_a_number<typename Tile::A>();
}

}  // namespace ort_ops::cuda::ragged
