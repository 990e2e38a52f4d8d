#include "ops/recurrence/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/batched_product.h"
#include "primitives/cpu/isa.h"

namespace ort_ops::recurrence {

// Transposed once, rather than by each step's product.
template <class T>
Matrices<T> laid_for_products(Cpu& call, const Sizes& sizes, const T* weights) {
  const int64_t width = sizes.width(), hidden = sizes.hidden;
  T* turned = call.scratch<T>(sizes.directions * width * hidden);
  call.parallel_for(sizes.directions * hidden, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* from = weights + row / hidden * width * hidden + row % hidden;
      for (int64_t j = 0; j < width; ++j) turned[row * width + j] = from[j * hidden];
    }
  });
  return {turned, width * hidden, false};
}

template <bool kIsGru, class Cell>
void update_row(const Cell& cell, const Row& row) {
  if (!row.is_live) {
    for (int64_t j = 0; j < cell.sizes.hidden; ++j) cell.template unit<kIsGru>(row, j);
    return;
  }
  cpu::widely_vectorized([&] {
    // Local copies, which no store can change, and of which the compiler knows the branch.
    const Cell own = cell;
    Row live = row;
    live.is_live = true;
#pragma GCC ivdep
    for (int64_t j = 0; j < own.sizes.hidden; ++j) own.template unit<kIsGru>(live, j);
  });
}

template <class Cell>
void for_each_unit(Cpu& call, const Cell& cell, int64_t step) {
  constexpr int64_t kWorkOfUnit = 16;
  call.parallel_for(cell.sizes.states(), cell.sizes.hidden * kWorkOfUnit, [&](int64_t begin, int64_t end) {
    for (int64_t state = begin; state < end; ++state) {
      (cell.sizes.is_gru ? update_row<true, Cell> : update_row<false, Cell>)(cell, Row(cell.sizes, step, state));
    }
  });
}

static const Registration<Cpu, Recurrence, RecurrenceGrad> registration;

}  // namespace ort_ops::recurrence
