// Elements whose type is known only at run time, so that one kernel serves every type that computes in A.
#pragma once

#include "primitives/cuda/pack.cuh"

namespace ort_ops::cuda {

template <class A>
using Word = std::conditional_t<sizeof(A) == 8, uint64_t, uint32_t>;

template <class A>
struct AnyFloat {
  ElementType type;

  __device__ bool is_half() const { return sizeof(A) == 4 && type != ElementType::kFloat32; }
  __device__ int size_log2() const { return is_half() ? 1 : floor_log2(sizeof(A)); }
  __device__ int pack_size() const { return sizeof(uint4) >> size_log2(); }

  __device__ char* at(const void* tensor, int64_t index) const {
    return static_cast<char*>(const_cast<void*>(tensor)) + (index << size_log2());
  }

  // Loading and widening are separate, so that a thread can have several loads in flight.
  __device__ Word<A> load(const char* address) const {
    return is_half() ? __ldg(reinterpret_cast<const uint16_t*>(address))
                     : __ldg(reinterpret_cast<const Word<A>*>(address));
  }

  __device__ A widened(Word<A> bits) const {
    if (!is_half()) return bit_cast<A>(bits);
    return type == ElementType::kFloat16 ? widen(Float16{uint16_t(bits)}) : widen(BFloat16{uint16_t(bits)});
  }

  __device__ void store(A value, char* address) const {
    if (is_half()) {
      *reinterpret_cast<uint16_t*>(address) =
          type == ElementType::kFloat16 ? narrow_pair<Float16>(value, 0) : narrow_pair<BFloat16>(value, 0);
    } else {
      *reinterpret_cast<A*>(address) = value;
    }
  }

  // Calls `body(T{})` for a half type T.
  template <class Body>
  __device__ void with_half(Body body) const {
    if constexpr (sizeof(A) == 4) type == ElementType::kFloat16 ? body(Float16{}) : body(BFloat16{});
  }
};

}  // namespace ort_ops::cuda
