// A pack is 16 bytes of a tensor, the most that a thread can move with one instruction.
#pragma once

#include "primitives/integers.h"

namespace ort_ops::cuda {

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

ORT_OPS_HOST_DEVICE bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

// kStreaming marks data as the first to leave the second-level cache. That keeps offsets, partial sums and code there
// while a large tensor goes by, but was measured to slow down kernels that both read and write in bulk.
enum class Caching { kNormal, kStreaming };

template <Caching kCaching>
__device__ __forceinline__ uint4 load_quad(const uint4* address) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kCaching == Caching::kStreaming) {
    uint64_t policy;
    uint4 quad;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w)
                 : "l"(address), "l"(policy));
    return quad;
  }
#endif
  return __ldg(address);
}

template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t word;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

// Held as words, so that half types take half a register. Indices must be known at compile time. int64 labels come
// in longer packs, to match the floats beside them.
template <class T, int kSize = kPackSize<T>>
struct Pack {
  static constexpr int kWords = kSize * sizeof(T) / 4;
  uint32_t words[kWords];

  __device__ T get(int index) const {
    if constexpr (sizeof(T) == 2) {
      return bit_cast<T>(static_cast<uint16_t>(words[index / 2] >> index % 2 * 16));
    } else {
      T value;
      memcpy(&value, words + index * (sizeof(T) / 4), sizeof(T));
      return value;
    }
  }

  __device__ void set(int index, T value) {
    if constexpr (sizeof(T) == 2) {
      words[index / 2] = __byte_perm(words[index / 2], bit_cast<uint16_t>(value), index % 2 ? 0x5410 : 0x3254);
    } else {
      memcpy(words + index * (sizeof(T) / 4), &value, sizeof(T));
    }
  }

  // Drops the first element and appends one: a way to work through a pack in a loop that is not unrolled.
  __device__ void push(T value) {
    constexpr int kStep = sizeof(T) / 4;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = __funnelshift_r(words[i], i + 1 < kWords ? words[i + 1] : 0, 16);
      } else if (i + kStep < kWords) {
        words[i] = words[i + kStep];
      }
    }
    set(kSize - 1, value);
  }

  __device__ static Pack splat(T value) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) pack.set(i, value);
    return pack;
  }

  __device__ static Pack rounded(const Wide<T> (&values)[kSize]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (sizeof(T) != 2) {
        pack.set(i, values[i]);
      } else if (i % 2) {
        pack.words[i / 2] = narrow_pair<T>(values[i - 1], values[i]);
      }
    }
    return pack;
  }

  template <Caching kCaching = Caching::kNormal>
  __device__ static Pack load(const T* aligned) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 quad = load_quad<kCaching>(reinterpret_cast<const uint4*>(aligned) + i / 4);
      pack.words[i] = quad.x, pack.words[i + 1] = quad.y, pack.words[i + 2] = quad.z, pack.words[i + 3] = quad.w;
    }
    return pack;
  }

  template <Caching kCaching = Caching::kNormal>
  __device__ void store(T* aligned) const {
    const uint4 quad = make_uint4(words[0], words[1], words[2], words[3]);
    if constexpr (kCaching == Caching::kStreaming) {
      __stcs(reinterpret_cast<uint4*>(aligned), quad);
    } else {
      *reinterpret_cast<uint4*>(aligned) = quad;
    }
  }

  // These two are slow and small, for the end of a tensor and for tensors that are not aligned.
  __device__ static Pack load_some(const T* data, int64_t available) {
    Pack pack{};
    const int count = lesser(available, kSize);
#pragma unroll 1
    for (int i = 0; i < kSize; ++i) pack.push(i < count ? data[i] : T{});
    return pack;
  }

  __device__ void store_some(T* data, int64_t available) const {
    Pack rest = *this;
    const int count = lesser(available, kSize);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      data[i] = rest.get(0);
      rest.push(T{});
    }
  }
};

// A pack at any position of a tensor, cut from the two aligned packs around it. Loading and cutting are separate, so
// that a thread can have several loads in flight.
template <class T>
struct Window {
  Pack<T> low, high;
  int shift;  // bytes

  // Both aligned packs must be within the tensor.
  template <Caching kCaching = Caching::kNormal>
  __device__ static Window load(const T* data) {
    const int shift = reinterpret_cast<uintptr_t>(data) % 16;
    const T* aligned = reinterpret_cast<const T*>(reinterpret_cast<const char*>(data) - shift);
    return {Pack<T>::template load<kCaching>(aligned), Pack<T>::template load<kCaching>(aligned + kPackSize<T>), shift};
  }

  __device__ Pack<T> cut() const {
    const uint32_t both[] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                             high.words[0], high.words[1], high.words[2], high.words[3]};
    uint32_t words[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? both[i + 2] : both[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = sizeof(T) < 8 && shift & 4 ? words[i + 1] : words[i];
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pack.words[i] = sizeof(T) == 2 ? __funnelshift_r(words[i], words[i + 1], shift * 8 & 16) : words[i];
    }
    return pack;
  }
};

}  // namespace ort_ops::cuda
