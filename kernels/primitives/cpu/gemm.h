// Matrix products on the CPU: out [rows, columns] = left [rows, depth] times right [depth, columns].
//
// Each element's terms are added in one fixed order, so the bits depend neither on the number of threads nor on how a
// caller cuts the rows and columns into tiles. Products are fused into the sums where the processor has FMA.
#pragma once

#include "primitives/cpu/device.h"

namespace ort_ops::cpu {

struct ProductSize {
  int64_t rows, columns, depth;
};

// A matrix whose stored rows are `stride` elements apart. If `transposed`, those are the factor's columns.
// A is float or double; a factor of floats may be stored in a half type.
template <class A>
struct Factor {
  template <class T>
  Factor(const T* data, int64_t stride, bool transposed = false)
      : data(data), type(kElementType<T>), stride(stride), transposed(transposed) {
    static_assert(std::is_same_v<Wide<T>, A>);
  }

  const void* data;
  ElementType type;
  int64_t stride;
  bool transposed;
};

// Where a product goes, and what is added to it on the way.
template <class A>
struct Product {
  A* data;
  int64_t stride;
  const A* addend = nullptr;  // with the same stride; pass `data` to accumulate
  const A* bias = nullptr;    // one for each column
};

// On this thread, as for a tile inside `parallel_for`. It never throws, and takes 340 kB of stack.
template <class A>
void gemm(ProductSize size, Factor<A> left, Factor<A> right, Product<A> out);

// On the session's threads, for a product that is not empty.
template <class A>
void gemm(Cpu& call, ProductSize size, Factor<A> left, Factor<A> right, Product<A> out);

}  // namespace ort_ops::cpu
