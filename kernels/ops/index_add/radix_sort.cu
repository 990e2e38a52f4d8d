// Each warp takes a span of the items.
#include "ops/index_add/radix_sort.cuh"
#include "primitives/cuda/fold.cuh"
#include "primitives/cuda/formula.cuh"

namespace ort_ops::cuda {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kFewestSpanItems = 384, kMostSpans = 4096;

// One pass of the sort. The first makes its items from the indices.
struct Pass {
  const int64_t* indices;
  const Item* items;
  int64_t count, rows, span_size;
  int spans, shift;
  int64_t* counts;  // [digits, spans]; after `scan_counts`, how many items with the digit earlier spans hold
  int64_t* totals;  // [digits]

  __device__ Item item(int64_t index) const {
    return items ? items[index] : Item{target_row(indices[index], rows), index};
  }

  // Calls `visit(item, place)` in order on this warp's items, counting places for each digit on from `next`.
  template <class Visit>
  __device__ void number_items(int64_t* next, Visit visit) const {
    const int64_t begin = blockIdx.x * span_size, end = lesser(begin + span_size, count);
    Item ahead = item(lesser(begin + threadIdx.x, end - 1));
    for (int64_t first = begin; first < end; first += kWarpSize) {
      const bool active = first + threadIdx.x < end;
      const Item mine = ahead;
      ahead = item(lesser(first + kWarpSize + threadIdx.x, end - 1));
      const int digit = active ? mine.row >> shift & (kDigits - 1) : kDigits;
      const unsigned peers = __match_any_sync(kAllLanes, digit);
      const int rank = __popc(peers & ((1u << threadIdx.x) - 1));
      __syncwarp();
      if (active) visit(mine, next[digit] + rank);
      __syncwarp();
      if (active && rank == 0) next[digit] += __popc(peers);
    }
    __syncwarp();
  }
};

// Writes the sum of the earlier values for each of `count`, and returns the sum of all. For one warp.
__device__ int64_t exclusive_scan(const int64_t* values, int count, int64_t* sums) {
  int64_t carried = 0, ahead = threadIdx.x < count ? values[threadIdx.x] : 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int index = first + threadIdx.x;
    const int64_t value = ahead;
    ahead = index + kWarpSize < count ? values[index + kWarpSize] : 0;
    int64_t through_mine = value;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, through_mine, distance);
      if (threadIdx.x >= distance) through_mine += earlier;
    }
    if (index < count) sums[index] = carried + through_mine - value;
    carried += __shfl_sync(kAllLanes, through_mine, kWarpSize - 1);
  }
  return carried;
}

__global__ void count_digits(Pass pass) {
  __shared__ int64_t counts[kDigits];
  for (int digit = threadIdx.x; digit < kDigits; digit += kWarpSize) counts[digit] = 0;
  pass.number_items(counts, [](Item, int64_t) {});
  for (int digit = threadIdx.x; digit < kDigits; digit += kWarpSize) {
    pass.counts[digit * pass.spans + blockIdx.x] = counts[digit];
  }
}

__global__ void scan_counts(Pass pass) {
  int64_t* counts = pass.counts + blockIdx.x * pass.spans;
  const int64_t total = exclusive_scan(counts, pass.spans, counts);
  if (threadIdx.x == 0) pass.totals[blockIdx.x] = total;
}

__global__ void place_items(Pass pass, Item* sorted) {
  __shared__ int64_t next[kDigits];
  exclusive_scan(pass.totals, kDigits, next);
#pragma unroll
  for (int first = 0; first < kDigits; first += kWarpSize) {
    next[first + threadIdx.x] += pass.counts[(first + threadIdx.x) * pass.spans + blockIdx.x];
  }
  pass.number_items(next, [&](Item item, int64_t place) { sorted[place] = item; });
}

__global__ void find_offsets(const Item* sorted, int64_t count, int64_t rows, int64_t* offsets) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row > rows) return;
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (sorted[middle].row < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  offsets[row] = low;
}

}  // namespace

const Item* sort_by_row(Cuda& call, const Scatter& scatter, int64_t* offsets) {
  const auto [indices, count, rows, width] = scatter;
  const int64_t span_size = greater(ceil_div(count, kMostSpans * kWarpSize) * kWarpSize, kFewestSpanItems);
  const int spans = ceil_div(count, span_size), bits = greater(ceil_log2(rows + 1), 1);
  int64_t* counts = call.scratch<int64_t>(kDigits * (spans + 1));
  Item* buffers[] = {call.scratch<Item>(count), call.scratch<Item>(bits > kDigitBits ? count : 0)};
  Pass pass{indices, nullptr, count, rows, span_size, spans, 0, counts, counts + kDigits * spans};
  for (; pass.shift < bits; pass.shift += kDigitBits) {
    Item* sorted = buffers[pass.shift / kDigitBits % 2];
    call.launch(count_digits, spans, kWarpSize, pass);
    call.launch(scan_counts, kDigits, kWarpSize, pass);
    call.launch(place_items, spans, kWarpSize, pass, sorted);
    pass.items = sorted;
  }
  call.launch(find_offsets, ceil_div(rows + 1, kThreads), kThreads, pass.items, count, rows, offsets);
  return pass.items;
}

}  // namespace ort_ops::cuda
