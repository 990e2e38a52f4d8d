#include "ops/index_add/few_updates.cuh"
#include "ops/index_add/picked_rows.cuh"
#include "ops/index_add/radix_sort.cuh"
#include "plugin/registry.h"
#include "primitives/cuda/loops.cuh"

namespace ort_ops {
namespace cuda {
namespace {

template <class Unit>
__global__ void gather_rows(const Item* sorted, const Unit* updates, Divisor<int64_t> width, int64_t size, Unit* out) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= size) return;
  int64_t row = index;
  const int64_t column = width.split(row);
  out[index] = updates[sorted[row].source * width.value() + column];
}

__global__ void list_sources(const Item* sorted, int64_t count, int64_t* order) {
  const int64_t place = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (place < count) order[place] = sorted[place].source;
}

template <class Unit>
void gather_in_units(Cuda& call, const Item* sorted, const void* updates, int64_t count, int64_t row_bytes, void* out) {
  const int64_t width = row_bytes / sizeof(Unit), size = count * width;
  call.launch(gather_rows<Unit>, ceil_div(size, kThreads), kThreads, sorted, static_cast<const Unit*>(updates), width,
              size, static_cast<Unit*>(out));
}

}  // namespace
}  // namespace cuda

template <class T>
void add_by_row(Cuda& call, const Scatter& scatter, const T* updates, T* out) {
  const auto [indices, count, rows, width] = scatter;
  using namespace cuda;
  if (count <= few::kMostUpdates && greater(rows, width) < INT32_MAX) {
    return few::add_updates(call, scatter, updates, true, out);
  }
  int64_t* offsets = call.scratch<int64_t>(rows + 1);
  const Item* sorted = sort_by_row(call, scatter, offsets);
  T* grouped = call.scratch<T>(count * width);
  const bool in_packs = is_aligned(updates) && width % kPackSize<T> == 0;
  (in_packs ? gather_in_units<uint4> : gather_in_units<T>)(call, sorted, updates, count, width * sizeof(T), grouped);
  sum_segments(call, Segments{offsets, rows, count, width}, grouped, out);  // NaN throughout, after a bad index
}

void sort_indices(Cuda& call, const Scatter& scatter, int64_t* order, int64_t* offsets) {
  using namespace cuda;
  const Item* sorted = sort_by_row(call, scatter, offsets);
  call.launch(list_sources, ceil_div(scatter.count, kThreads), kThreads, sorted, scatter.count, order);
}

template <class A>
void add_to_rows(Cuda& call, const Scatter& scatter, const A* updates, A* out) {
  using namespace cuda;
  if (greater(scatter.rows, scatter.width) >= INT32_MAX) fail("On CUDA, Indices needs a smaller table.");
  for (int64_t first = 0; first < scatter.count; first += few::kMostUpdates) {
    const Scatter some{scatter.indices + first, lesser(few::kMostUpdates, scatter.count - first), scatter.rows,
                       scatter.width};
    few::add_updates(call, some, updates + first * scatter.width, false, out);
  }
}

template void add_to_rows(Cuda&, const Scatter&, const float*, float*);
template void add_to_rows(Cuda&, const Scatter&, const double*, double*);

static const Registration<Cuda, IndexAdd, SortIndices, GatherSum> registration;

}  // namespace ort_ops
