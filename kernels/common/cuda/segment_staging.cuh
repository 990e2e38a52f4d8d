// Moves a tile between a tensor and shared memory: in packs where it can, and otherwise each thread its own run.
#pragma once

#include "common/cuda/pack.cuh"
#include "common/cuda/segment_tiles.cuh"

namespace ort_ops::cuda {

template <class T>
struct alignas(16) WidePack {
  Wide<T> values[kPackSize<T>];
};

// Calls `whole(slot, place)` for this thread's packs, and `single(slot, place)` for its other elements, with their
// positions in the tile and in the tensor.
template <class T, class Tile, class Whole, class Single>
__device__ __forceinline__ void for_my_share(const Tile& tile, Whole whole, Single single) {
  constexpr int kSize = kPackSize<T>;
  const Tiling& plan = tile.plan;
  const int64_t width = plan.segments.width, start = tile.first_row * width + tile.first_column;
  const int size = tile.rows * tile.pitch();
  int slot = tile.run * Tile::kRows * tile.pitch() + tile.column, slot_step = tile.pitch(), singles = Tile::kRows;
  int64_t place = start + tile.run * Tile::kRows * width + tile.column;
  if (plan.in_packs) {
    int row = threadIdx.x * kSize;
    const int column = plan.pitch.split(row);
    const int64_t step = plan.runs * kSize * width;
    place = start + row * width + column;
    slot = column < tile.columns ? threadIdx.x * kSize : size;
#pragma unroll 3
    for (; slot + kSize <= size; slot += plan.threads * kSize, place += step) whole(slot, place);
    slot = size / kSize * kSize + threadIdx.x, place = start + slot, singles = 1;
  } else if (tile.column >= tile.columns) {
    return;
  }
  singles = slot < size ? lesser(singles, tile.rows - tile.run * Tile::kRows * !plan.in_packs) : 0;
#pragma unroll 4
  for (int i = 0; i < singles; ++i, slot += slot_step, place += width) single(slot, place);
}

__device__ __forceinline__ void start_copy(const void* from, void* to) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
  *static_cast<uint4*>(to) = __ldg(static_cast<const uint4*>(from));
#endif
}

// Loading takes two calls, so that other work can go between them. A barrier must follow.
template <class Tile>
__device__ __forceinline__ void start_loading(const Tile& tile, const void* tensor, typename Tile::A* values) {
  with_type<typename Tile::A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    const T* data = static_cast<const T*>(tensor);
    const int64_t ahead = tile.index + tile.plan.ahead + 1 < tile.plan.tiles.value() ? int64_t{tile.plan.ahead} * tile.plan.tile_rows * tile.plan.segments.width : 0;
    for_my_share<T>(
        tile, [&](int slot, int64_t place) { start_copy(data + place, values + slot);
#ifdef __CUDA_ARCH__
         if (ahead) asm volatile("prefetch.global.L2 [%0];" ::"l"(data + place + ahead));
#endif
         },
        [&](int slot, int64_t place) { values[slot] = widen(data[place]); });
  });
}

// A pack of a half type has arrived in the first half of its place, and is widened there.
template <class Tile>
__device__ __forceinline__ void finish_loading(const Tile& tile, typename Tile::A* values) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  with_type<typename Tile::A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) == 2) {
      const auto widen_pack = [&](int slot, int64_t) {
        const auto pack = bit_cast<Pack<T>>(*reinterpret_cast<const uint4*>(values + slot));
        WidePack<T> wide;
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) wide.values[i] = widen(pack.get(i));
        *reinterpret_cast<WidePack<T>*>(values + slot) = wide;
      };
      for_my_share<T>(tile, widen_pack, [](int, int64_t) {});
    }
  });
}

// For the whole block, once each thread has finished its run.
template <class Tile>
__device__ __forceinline__ void store_tile(const Tile& tile, void* tensor) {
  __syncthreads();
  with_type<typename Tile::A>(tile.plan.type, [&](auto type) {
    using T = decltype(type);
    T* data = static_cast<T*>(tensor);
    const auto store_pack = [&](int slot, int64_t place) {
      const WidePack<T> wide = *reinterpret_cast<const WidePack<T>*>(tile.values + slot);
      Pack<T>::rounded(wide.values).store(data + place);
    };
    for_my_share<T>(tile, store_pack, [&](int slot, int64_t place) { data[place] = narrow<T>(tile.values[slot]); });
  });
}

// What bad offsets give.
template <class Tile>
__device__ __forceinline__ void fill_with_nan(const Tile& tile) {
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.size(); i += tile.plan.threads) tile.values[i] = not_a_number<typename Tile::A>();
}

}  // namespace ort_ops::cuda
