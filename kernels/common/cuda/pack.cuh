// A pack is 16 bytes of a tensor, the most that a thread can move with one instruction.
#pragma once

#include "common/integers.h"

namespace ort_ops::cuda {

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

ORT_OPS_HOST_DEVICE bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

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
      return {static_cast<uint16_t>(words[index / 2] >> index % 2 * 16)};
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(words[index]);
    } else {
      return bit_cast<T>(words[2 * index] | uint64_t{words[2 * index + 1]} << 32);
    }
  }

  __device__ void set(int index, T value) {
    if constexpr (sizeof(T) == 2) {
      words[index / 2] = __byte_perm(words[index / 2], value.bits, index % 2 ? 0x5410 : 0x3254);
    } else if constexpr (sizeof(T) == 4) {
      words[index] = bit_cast<uint32_t>(value);
    } else {
      words[2 * index] = static_cast<uint32_t>(bit_cast<uint64_t>(value));
      words[2 * index + 1] = bit_cast<uint64_t>(value) >> 32;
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

  __device__ static Pack load(const T* aligned) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 quad = __ldg(reinterpret_cast<const uint4*>(aligned) + i / 4);
      pack.words[i] = quad.x, pack.words[i + 1] = quad.y, pack.words[i + 2] = quad.z, pack.words[i + 3] = quad.w;
    }
    return pack;
  }

  __device__ void store(T* aligned) const {
    *reinterpret_cast<uint4*>(aligned) = make_uint4(words[0], words[1], words[2], words[3]);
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

  // Elements beyond `size` are unspecified.
  __device__ static Window load(const T* data, int64_t index, int64_t size) {
    constexpr int kSize = kPackSize<T>;
    Window window{};
    const int shift = reinterpret_cast<uintptr_t>(data + index) % 16;
    const int64_t first = index - shift / static_cast<int>(sizeof(T));
    if (first >= 0 && first + (shift ? 2 * kSize : kSize) <= size) {
      window.low = Pack<T>::load(data + first);
      if (shift) window.high = Pack<T>::load(data + first + kSize);
      window.shift = shift;
    } else {
      window.low = Pack<T>::load_some(data + index, size - index);
    }
    return window;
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
