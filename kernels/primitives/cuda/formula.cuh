// Evaluates an operator's formula on packs. Every loop moves aligned packs of the flat tensors, whatever their shape,
// and deals with the ends of rows in registers; so odd widths cost arithmetic rather than memory traffic.
#pragma once

#include "primitives/cuda/repeater.cuh"

namespace ort_ops::cuda {

constexpr int kThreads = 256;

struct Extent {
  int64_t size;
  int64_t whole_end;  // packs that start before it can be moved with one instruction
};

// The packs that a thread works on at once.
template <int kCount>
struct Slots {
  int64_t index[kCount];
  bool active[kCount];
  bool owned[kCount];  // false for a pack that another thread also reads, and writes the outputs of
};

template <class T, int kSize, int kCount>
struct Batch {
  Pack<T, kSize> packs[kCount];

  __device__ auto get(int slot, int index) const { return widen(packs[slot].get(index)); }
};

struct BatchOfOnes {
  __device__ float get(int, int) const { return 1; }
};

template <class Operand>
Operand for_device(Cuda&, const Operand& operand) {
  return operand;
}

template <class T>
Repeater<T> for_device(Cuda& call, const Broadcast<T>& operand) {
  return Repeater<T>(tabulated(call, operand));
}

template <class Operand>
using OnDevice = decltype(for_device(std::declval<Cuda&>(), std::declval<Operand>()));

template <class Operand>
bool is_aligned_operand(const Operand& operand) {
  if constexpr (std::is_same_v<Operand, Ones> || !std::is_same_v<Operand, OnDevice<Operand>>) {
    return true;
  } else {
    return is_aligned(operand.data);
  }
}

template <class T, int kOutputs, class... Operands>
Extent extent_of(int64_t size, const Outputs<T, kOutputs>& outputs, const Operands&... operands) {
  bool aligned = (is_aligned_operand(operands) && ...);
  for (const T* output : outputs.data) aligned = aligned && is_aligned(output);
  return {size, aligned ? size - kPackSize<T> + 1 : 0};
}

// `whole` says that every active slot is before the extent's whole_end.
template <int kSize, Caching kCaching, int kCount, class T>
__device__ __forceinline__ auto load(Dense<T> operand, const Slots<kCount>& slots, int64_t size, bool whole) {
  Batch<T, kSize, kCount> batch{};
  if (whole) {
#pragma unroll
    for (int slot = 0; slot < kCount; ++slot) {
      if (slots.active[slot])
        batch.packs[slot] = Pack<T, kSize>::template load<kCaching>(operand.data + slots.index[slot]);
    }
  } else {
#pragma unroll
    for (int slot = 0; slot < kCount; ++slot) {
      const int64_t index = slots.index[slot];
      batch.packs[slot] = Pack<T, kSize>::load_some(operand.data + index, slots.active[slot] ? size - index : 0);
    }
  }
  return batch;
}

template <int kSize, Caching kCaching, int kCount, class T>
__device__ __forceinline__ auto load(DenseOrOnes<T> operand, const Slots<kCount>& slots, int64_t size, bool whole) {
  if (operand.data) return load<kSize, kCaching>(Dense<T>{operand.data}, slots, size, whole);
  Batch<T, kSize, kCount> batch;
#pragma unroll
  for (int slot = 0; slot < kCount; ++slot) batch.packs[slot] = Pack<T>::splat(narrow<T>(1));
  return batch;
}

template <int kSize, Caching kCaching, int kCount, class T>
__device__ __forceinline__ auto load(const Repeater<T>& operand, const Slots<kCount>& slots, int64_t size, bool whole) {
  if (operand.is_dense && whole) return load<kSize, kCaching>(Dense<T>{operand.data}, slots, size, true);
  Batch<T, kSize, kCount> batch{};
#pragma unroll
  for (int slot = 1; slot < kCount; ++slot) {
    if (slots.active[slot]) operand.prefetch(slots.index[slot]);  // each slot's load waits for the one before
  }
#pragma unroll
  for (int slot = 0; slot < kCount; ++slot) {
    if (slots.active[slot]) batch.packs[slot] = operand.load(slots.index[slot]);
  }
  return batch;
}

template <int kSize, Caching kCaching, int kCount>
__device__ __forceinline__ BatchOfOnes load(Ones, const Slots<kCount>&, int64_t, bool) {
  return {};
}

template <class T, class Math, int kOutputs>
struct Formula {
  using A = Wide<T>;
  static constexpr int kSize = kPackSize<T>;
  static constexpr Caching kCaching = kOutputs == 0 ? Caching::kStreaming : Caching::kNormal;

  Math math;
  Outputs<T, kOutputs> outputs;
  Extent extent;

  // Writes the outputs, and calls `use_terms(slot, terms)` for each active slot if the formula has terms.
  template <int kCount, class UseTerms, class... Operands>
  __device__ __forceinline__ void evaluate(const Slots<kCount>& slots, UseTerms use_terms,
                                           const Operands&... operands) const {
    bool whole = true;
#pragma unroll
    for (int slot = 0; slot < kCount; ++slot) whole &= !slots.active[slot] || slots.index[slot] < extent.whole_end;
    compute(slots, whole, use_terms, load<kSize, kCaching>(operands, slots, extent.size, whole)...);
  }

 private:
  template <int kCount, class UseTerms, class... Batches>
  __device__ __forceinline__ void compute(const Slots<kCount>& slots, bool whole, UseTerms use_terms,
                                          const Batches&... batches) const {
    constexpr int kResults = sizeof(math(static_cast<A>(batches.get(0, 0))...)) / sizeof(A);
#pragma unroll
    for (int slot = 0; slot < kCount; ++slot) {
      if (!slots.active[slot]) continue;
      A values[kResults][kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const auto results = math(static_cast<A>(batches.get(slot, i))...);
#pragma unroll
        for (int k = 0; k < kResults; ++k) values[k][i] = results.values[k];
      }
#pragma unroll
      for (int k = 0; k < kOutputs; ++k) {
        if (!outputs.data[k] || !slots.owned[slot]) continue;
        const int64_t index = slots.index[slot];
        const Pack<T> pack = Pack<T>::rounded(values[k]);
        whole ? pack.store(outputs.data[k] + index) : pack.store_some(outputs.data[k] + index, extent.size - index);
      }
      if constexpr (kResults > kOutputs) use_terms(slot, values[kOutputs]);
    }
  }
};

}  // namespace ort_ops::cuda
