// Blocks share out the elements that are written, so neither lengths nor repeats affect the stores.
#include "common/cuda/device.cuh"
#include "common/cuda/offsets.cuh"
#include "common/cuda/pack.cuh"
#include "common/registry.h"
#include "sequence_repeat/operator.h"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kRepeatThreads = 256, kCountsPerThread = 4, kCountStep = kRepeatThreads * kCountsPerThread;
constexpr int kMostCountBlocks = 1024, kMostSteps = 8, kEnoughBlocks = 1024;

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
  __shared__ Counts sums[kRepeatThreads];
  for (int distance = 1;; distance *= 2) {
    __syncthreads();
    sums[threadIdx.x] = mine;
    __syncthreads();
    if (distance == kRepeatThreads) break;
    if (threadIdx.x >= distance) mine = mine + sums[threadIdx.x - distance];
  }
  total = sums[kRepeatThreads - 1];
  return threadIdx.x > 0 ? sums[threadIdx.x - 1] : Counts{};
}

__global__ void count_copies(Copies copies, int64_t share, Counts* sums) {
  const int64_t begin = blockIdx.x * share, end = lesser(begin + share, copies.segments.count);
  Counts mine{}, total;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < end; i += kRepeatThreads) mine = mine + counts_of(copies, i);
  scan(mine, total);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

// Block b stands for block b + `skipped` of `count_copies`.
__global__ void place_copies(Copies copies, int64_t share, const Counts* sums, int skipped, int64_t* first_rows,
                             int64_t* first_sequences, int64_t* totals) {
  const int block = blockIdx.x + skipped;
  const int64_t end = lesser((block + 1) * share, copies.segments.count);
  Counts earlier{}, total;
  for (int i = threadIdx.x; i < block; i += kRepeatThreads) earlier = earlier + sums[i];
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

// Finds the sequence of each position that a block writes. Sequence i starts at `starts[i] * scale`.
struct Finder {
  Segments starts;
  Divisor<int64_t> scale;
  int64_t size;
  int block_size;

  // Calls `visit(position, find)` for every `kSize`th position, where `find(position)` gives a sequence.
  template <int kSize, class Visit>
  __device__ void for_positions(Visit visit) const {
    __shared__ int64_t ends[2];
    const int64_t begin = int64_t{blockIdx.x} * block_size, end = lesser(begin + block_size, size);
    if (threadIdx.x < 2 * kWarpSize) {
      const int64_t found = find_sequence_as_warp(starts, scale.quotient(threadIdx.x < kWarpSize ? begin : end - 1));
      if (threadIdx.x % kWarpSize == 0) ends[threadIdx.x / kWarpSize] = found;
    }
    __syncthreads();
    const int64_t first = ends[0];
    const uint32_t last = ends[1] - first;
    const auto find = [&](int64_t position) {
      return first + search(starts.offsets + first, 0, last, scale.quotient(position));
    };
#pragma unroll 1
    for (int64_t position = begin + threadIdx.x * kSize; position < end; position += kRepeatThreads * kSize)
      visit(position, find);
  }
};

template <class... Parameters, class... Arguments>
void launch_finding(Cuda& call, void (*kernel)(Finder, Parameters...), const int64_t* starts, int64_t count,
                    int64_t scale, int64_t size, int pack_size, const Arguments&... arguments) {
  const int step = kRepeatThreads * pack_size,
            block_size = step * lesser(ceil_div(size, step * kEnoughBlocks), kMostSteps);
  call.launch(kernel, ceil_div(size, block_size), kRepeatThreads, Finder{{starts, count}, scale, size, block_size},
              arguments...);
}

__global__ void offsets_kernel(Copies copies, int64_t count, int64_t* offsets) {
  const int64_t index = int64_t{blockIdx.x} * kRepeatThreads + threadIdx.x;
  if (index == count) offsets[index] = copies.totals[0];
  if (index >= count) return;
  const int64_t sequence =
      copies.is_uniform ? index / *copies.repeats : search(copies.first_sequences, 0, copies.segments.count - 1, index);
  offsets[index] = copies.first_row(sequence) + (index - copies.first_sequence(sequence)) * copies.length_of(sequence);
}

// Values are only copied, so the width is in units, of up to a pack.
template <class Unit>
__global__ void __launch_bounds__(kRepeatThreads)
    repeat_kernel(Finder finder, Copies copies, const Unit* x, Unit* out) {
  constexpr int kSize = kPackSize<Unit>;
  const int64_t width = copies.segments.width;
  finder.for_positions<kSize>([&](int64_t position, auto find) {
    const Unit* source;
    int64_t period, phase;
    int left;  // of the sequence's copies, as far as matters to a pack
    const auto enter = [&](int64_t sequence, int64_t at) {
      source = x + copies.segments.offsets[sequence] * width, period = copies.length_of(sequence) * width;
      phase = at - copies.first_row(sequence) * width;
      left = lesser(period * copies.count_of(sequence) - phase, kSize);
    };
    int64_t sequence = find(position);
    enter(sequence, position);
    phase = (phase | period) >> 32 ? phase % period : static_cast<uint32_t>(phase) % static_cast<uint32_t>(period);
    const int count = lesser(finder.size - position, kSize);
    Pack<Unit> pack{};
    if (kSize == 1 || phase + kSize <= period) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack.set(i, __ldg(source + phase + i));
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i, --left) {
        if (i >= count) break;
        if (i > 0 && left == 0) {
          ++sequence;
          if (copies.first_row(sequence + 1) * width == position + i) sequence = find(position + i);
          enter(sequence, position + i);
        }
        pack.set(i, __ldg(source + phase));
        phase = phase + 1 == period ? 0 : phase + 1;
      }
    }
    count == kSize&& is_aligned(out) ? pack.store(out + position) : pack.store_some(out + position, count);
  });
}

template <class T>
__global__ void fill_with_nan(int64_t size, T* out) {
  const int64_t position = int64_t{blockIdx.x} * kRepeatThreads + threadIdx.x;
  if (position < size) out[position] = narrow<T>(not_a_number<Wide<T>>());
}

// With a pack for each thread where rows are whole packs, and otherwise an element.
template <class T, int kSize>
__global__ void __launch_bounds__(kRepeatThreads)
    add_copies_kernel(Finder finder, Copies copies, int64_t rows, const T* d_out, T* dx) {
  using A = Wide<T>;
  constexpr int kBlockCopies = 64;
  const int64_t width = copies.segments.width;
  const bool valid = copies.totals[0] == rows;
  finder.for_positions<kSize>([&](int64_t position, auto find) {
    const int64_t sequence = find(position), repeats = valid ? copies.count_of(sequence) : 0;
    const int64_t period = valid ? copies.length_of(sequence) * width : 0;
    const T* source =
        valid ? d_out + position + (copies.first_row(sequence) - copies.segments.offsets[sequence]) * width : nullptr;
    const auto add_some = [&](int count, A(&sums)[kSize]) {
#pragma unroll 4
      for (int copy = 0; copy < count; ++copy, source += period) {
        if constexpr (kSize == 1) {
          sums[0] += widen(*source);
        } else {
          const auto pack = Pack<T>::load(source);
#pragma unroll
          for (int i = 0; i < kSize; ++i) sums[i] += widen(pack.get(i));
        }
      }
    };
    A sums[kSize], lost[kSize] = {};
    for (A& sum : sums) sum = valid ? 0 : not_a_number<A>();
#pragma unroll 1
    for (int64_t left = repeats; left > 0; left -= kBlockCopies) {
      // What each addition rounds away goes into the next block.
      add_some(lesser(left, kBlockCopies), lost);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const A sum = sums[i] + lost[i];
        lost[i] = sum - sum == 0 ? lost[i] - (sum - sums[i]) : 0, sums[i] = sum;
      }
    }
    if constexpr (kSize == 1) {
      dx[position] = narrow<T>(sums[0]);
    } else {
      Pack<T>::rounded(sums).store(dx + position);
    }
  });
}

template <class Unit>
void repeat_in_units(Cuda& call, Copies copies, int64_t rows, const void* x, void* out) {
  const Segments& segments = copies.segments;
  const int64_t width = copies.segments.width /= sizeof(Unit);
  launch_finding(call, repeat_kernel<Unit>, copies.is_uniform ? segments.offsets : copies.first_rows, segments.count,
                 copies.is_uniform ? rows / segments.rows * width : width, rows * width, kPackSize<Unit>, copies,
                 static_cast<const Unit*>(x), static_cast<Unit*>(out));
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
  if (blocks > 1) call.launch(count_copies, blocks, kRepeatThreads, copies, share, sums);
  call.launch(place_copies, skipped > 0 ? 1 : blocks, kRepeatThreads, copies, share, sums, skipped, first_rows,
              first_sequences, totals);
  copies.first_rows = first_rows, copies.first_sequences = first_sequences, copies.totals = totals;
  return copies;
}

void write_repeated_offsets(Cuda& call, const Copies& copies, int64_t count, int64_t* offsets) {
  call.launch(cuda::offsets_kernel, ceil_div(count + 1, cuda::kRepeatThreads), cuda::kRepeatThreads, copies, count,
              offsets);
}

template <class T>
void repeat_sequences(Cuda& call, const Copies& copies, int64_t rows, const T* x, T* out) {
  using namespace cuda;
  Copies in_bytes = copies;
  in_bytes.segments.width *= sizeof(T);
  const uintptr_t bits = in_bytes.segments.width | reinterpret_cast<uintptr_t>(x) | reinterpret_cast<uintptr_t>(out);
  const auto repeat = bits % 16 == 0  ? repeat_in_units<uint4>
                      : bits % 4 == 0 ? repeat_in_units<uint32_t>
                                      : repeat_in_units<uint16_t>;
  repeat(call, in_bytes, rows, x, out);
}

template <class T>
void write_nan(Cuda& call, int64_t size, T* out) {
  call.launch(cuda::fill_with_nan<T>, ceil_div(size, cuda::kRepeatThreads), cuda::kRepeatThreads, size, out);
}

template <class T>
void add_copies(Cuda& call, const Copies& copies, int64_t rows, const T* d_out, T* dx) {
  using namespace cuda;
  const Segments& segments = copies.segments;
  const bool in_packs = segments.width % kPackSize<T> == 0 && is_aligned(d_out) && is_aligned(dx);
  launch_finding(call, in_packs ? add_copies_kernel<T, kPackSize<T>> : add_copies_kernel<T, 1>, segments.offsets,
                 segments.count, segments.width, segments.rows * segments.width, in_packs ? kPackSize<T> : 1, copies,
                 rows, d_out, dx);
}

static const Registration<Cuda, SequenceRepeat, SequenceRepeatGrad> registration;

}  // namespace ort_ops
