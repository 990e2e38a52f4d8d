// Checks the offsets and repeats, and works out where the copies of each sequence go.
#include "ops/sequence_repeat/cuda_plan.cuh"

#include "primitives/cuda/offsets.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kCountThreads = 256, kCountsPerThread = 4, kCountStep = kCountThreads * kCountsPerThread;
constexpr int kMostCountBlocks = 1024;

// In float64, which cannot wrap around, and in which NaN can stand for a bad value.
struct Counts {
  double rows, sequences;

  __device__ Counts operator+(Counts other) const { return {rows + other.rows, sequences + other.sequences}; }
};

__device__ Counts counts_of(const Copies& copies, int64_t sequence) {
  const uint64_t begin = copies.segments.offsets[sequence], end = copies.segments.offsets[sequence + 1];
  const double repeats = copies.count_of(sequence);
  return {begin <= end && repeats >= 0 ? repeats * (end - begin) : not_a_number<double>(), repeats};
}

// Returns the sum over the earlier threads, and sets `total` to that over all. For the whole block.
__device__ __noinline__ Counts scan(Counts mine, Counts& total) {
  __shared__ Counts sums[kCountThreads];
  for (int distance = 1;; distance *= 2) {
    __syncthreads();
    sums[threadIdx.x] = mine;
    __syncthreads();
    if (distance == kCountThreads) break;
    if (threadIdx.x >= distance) mine = mine + sums[threadIdx.x - distance];
  }
  total = sums[kCountThreads - 1];
  return threadIdx.x > 0 ? sums[threadIdx.x - 1] : Counts{};
}

__global__ void count_copies(Copies copies, int64_t share, Counts* sums) {
  const int64_t begin = blockIdx.x * share, end = lesser(begin + share, copies.segments.count);
  Counts mine{}, total;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < end; i += kCountThreads) mine = mine + counts_of(copies, i);
  scan(mine, total);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

// Block b stands for block b + `skipped` of `count_copies`.
__global__ void place_copies(Copies copies, int64_t share, const Counts* sums, int skipped, int64_t* first_rows,
                             int64_t* first_sequences, int64_t* totals) {
  const int block = blockIdx.x + skipped;
  const int64_t end = lesser((block + 1) * share, copies.segments.count);
  Counts earlier{}, total;
  for (int i = threadIdx.x; i < block; i += kCountThreads) earlier = earlier + sums[i];
  if (block > 0) scan(earlier, earlier);
  for (int64_t base = block * share; base < end; base += kCountStep) {
    const int64_t first = base + threadIdx.x * kCountsPerThread;
    Counts before[kCountsPerThread + 1] = {};
#pragma unroll
    for (int i = 0; i < kCountsPerThread; ++i)
      before[i + 1] = before[i] + (first + i < end ? counts_of(copies, first + i) : Counts{});
    const Counts start = earlier + scan(before[kCountsPerThread], total);
#pragma unroll
    for (int i = 0; i < kCountsPerThread; ++i) {
      if (first_rows && first + i < end) {
        first_rows[first + i] = start.rows + before[i].rows,
                           first_sequences[first + i] = start.sequences + before[i].sequences;
      }
    }
    earlier = earlier + total;
  }
  if (blockIdx.x + 1 < gridDim.x || threadIdx.x > 0) return;
  const bool valid = has_valid_ends(copies.segments) && earlier.rows + earlier.sequences < kTooManyCopies;
  totals[0] = valid ? earlier.rows : -1, totals[1] = valid ? earlier.sequences : -1;
  if (first_rows) first_rows[end] = totals[0], first_sequences[end] = totals[1];
}

__global__ void offsets_kernel(Copies copies, int64_t count, int64_t* offsets) {
  const int64_t index = int64_t{blockIdx.x} * kCountThreads + threadIdx.x;
  if (index == count) offsets[index] = copies.totals[0];
  if (index >= count) return;
  const int64_t sequence =
      copies.is_uniform ? index / *copies.repeats : search(copies.first_sequences, 0, copies.segments.count - 1, index);
  offsets[index] = copies.first_row(sequence) + (index - copies.first_sequence(sequence)) * copies.length_of(sequence);
}

}  // namespace
}  // namespace cuda

Copies plan_copies(Cuda& call, Copies copies) {
  using namespace cuda;
  const int64_t count = copies.segments.count;
  if (count > UINT32_MAX) fail("On CUDA there can be at most %u sequences.", UINT32_MAX);
  const int64_t share = greater(ceil_div(count, kMostCountBlocks * kCountStep), 1) * kCountStep;
  const int blocks = greater(ceil_div(count, share), 1), skipped = copies.is_uniform && blocks > 1 ? blocks : 0;
  const auto list = [&] { return copies.is_uniform ? nullptr : call.scratch<int64_t>(count + 1); };
  int64_t *first_rows = list(), *first_sequences = list(), *totals = call.scratch<int64_t>(2);
  Counts* sums = call.scratch<Counts>(blocks);
  if (blocks > 1) call.launch(count_copies, blocks, kCountThreads, copies, share, sums);
  call.launch(place_copies, skipped > 0 ? 1 : blocks, kCountThreads, copies, share, sums, skipped, first_rows,
              first_sequences, totals);
  copies.first_rows = first_rows, copies.first_sequences = first_sequences, copies.totals = totals;
  return copies;
}

void write_repeated_offsets(Cuda& call, const Copies& copies, int64_t count, int64_t* offsets) {
  call.launch(cuda::offsets_kernel, ceil_div(count + 1, cuda::kCountThreads), cuda::kCountThreads, copies, count,
              offsets);
}

}  // namespace ort_ops
