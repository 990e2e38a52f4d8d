#include "ops/recurrence/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/batched_product.cuh"
#include "primitives/cuda/divisor.cuh"

namespace ort_ops::recurrence {

constexpr int kUnitThreads = 256;

template <class Cell>
__global__ void update_units(const __grid_constant__ Cell cell, cuda::Divisor<int64_t> hidden, int64_t step) {
  int64_t state = int64_t{blockIdx.x} * kUnitThreads + threadIdx.x;
  const int64_t j = hidden.split(state);
  if (state >= cell.sizes.states()) return;
  const Row row(cell.sizes, step, state);
  cell.sizes.is_gru ? cell.template unit<true>(row, j) : cell.template unit<false>(row, j);
}

template <class T>
Matrices<T> laid_for_products(Cuda&, const Sizes& sizes, const T* weights) {
  return {weights, sizes.width() * sizes.hidden, true};
}

template <class Cell>
void for_each_unit(Cuda& call, const Cell& cell, int64_t step) {
  const int64_t units = cell.sizes.states() * cell.sizes.hidden;
  call.launch(update_units<Cell>, ceil_div(units, kUnitThreads), kUnitThreads, cell, cell.sizes.hidden, step);
}

static const Registration<Cuda, Recurrence, RecurrenceGrad> registration;

}  // namespace ort_ops::recurrence
