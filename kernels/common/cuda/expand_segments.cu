// Blocks share out the flat output rather than the sequences, so neither lengths nor the width affect the stores.
#include "common/cuda/loops.cuh"
#include "common/cuda/offsets.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kFewestExpandSteps = 1;
constexpr int kMostExpandSteps = 8;
constexpr int kEnoughExpandBlocks = 2048;

struct ExpandPlan {
  Segments segments;
  Divisor<int64_t> width;
  int64_t size, whole_end;
  int64_t checks_per_block;  // each block checks its share of the offsets, and writes NaN if one is bad
  int tile_size;
};

// Reads X for one block's part of the output, which lies within the sequences up to `last`.
template <class T>
struct Expander {
  static constexpr int kSize = kPackSize<T>;

  const ExpandPlan& plan;
  const T* x;
  int64_t sequence, last;

  __device__ void advance_to(int64_t row) {
    const int64_t* offsets = plan.segments.offsets;
    if (sequence < last && offsets[sequence + 1] <= row) {
      ++sequence;
      if (sequence < last && offsets[sequence + 1] <= row) sequence = find_sequence(offsets, sequence + 1, last, row);
    }
  }

  // A pack that spans at most two rows.
  __device__ Pack<T> read_wide(int64_t row, int64_t column) {
    const int64_t width = plan.segments.width, size = plan.segments.count * width;
    const Window<T> window = Window<T>::load(x, sequence * width + column, size);
    Pack<T> pack = window.cut();
    if (column + kSize > width) {
      const int in_this_row = width - column;
      advance_to(row + 1);
      const T* next_row = x + sequence * width - in_this_row;
#pragma unroll
      for (int i = 1; i < kSize; ++i) {
        if (i >= in_this_row) pack.set(i, next_row[i]);
      }
    }
    return pack;
  }

  __device__ Pack<T> read_narrow(int64_t row, int column) {
    const int width = plan.segments.width;
    const auto rows_left = [&](int done) {
      return static_cast<int>(lesser(static_cast<uint64_t>(plan.segments.offsets[sequence + 1]) - row, kSize + done));
    };
    const T* source = x + sequence * width;
    int rows_done = 0, sequence_end = rows_left(0);
    Pack<T> pack{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      pack.set(i, source[column]);
      if (i + 1 == kSize || ++column < width) continue;
      column = 0;
      if (++rows_done < sequence_end) continue;
      advance_to(row + rows_done);
      source = x + sequence * width;
      sequence_end = rows_left(rows_done);
    }
    return pack;
  }
};

template <class T, bool kNarrow>
__global__ void __launch_bounds__(kThreads) expand_kernel(ExpandPlan plan, const T* x, T* out) {
  constexpr int kSize = kPackSize<T>;
  const Segments& segments = plan.segments;
  const int64_t begin = int64_t{blockIdx.x} * plan.tile_size, end = lesser(begin + plan.tile_size, plan.size);

  __shared__ int64_t bounds[2];
  bool bad = segments.count == 0;
  if (threadIdx.x < 2 * kWarpSize) {
    const int warp = threadIdx.x / kWarpSize;
    const int64_t sequence = find_sequence_as_warp(segments, plan.width.quotient(warp == 0 ? begin : end - 1));
    if (threadIdx.x % kWarpSize == 0) bounds[warp] = sequence;
  } else {
    bad |= !has_valid_ends(segments);
    const int64_t first = blockIdx.x * plan.checks_per_block,
                  last = lesser(first + plan.checks_per_block, segments.count);
    for (int64_t i = first + threadIdx.x - 2 * kWarpSize; i < last; i += kThreads - 2 * kWarpSize) {
      bad |= segments.offsets[i] > segments.offsets[i + 1];
    }
  }
  bad = __syncthreads_or(bad);

  Expander<T> expander{plan, x, bounds[0], bounds[1]};
#pragma unroll 1
  for (int64_t index = begin + threadIdx.x * kSize; index < end; index += kThreads * kSize) {
    Pack<T> pack = Pack<T>::splat(narrow<T>(not_a_number<Wide<T>>()));
    if (!bad) {
      int64_t row = index;
      const int64_t column = plan.width.split(row);
      expander.advance_to(row);
      pack = kNarrow ? expander.read_narrow(row, column) : expander.read_wide(row, column);
    }
    index < plan.whole_end ? pack.store(out + index) : pack.store_some(out + index, plan.size - index);
  }
}

}  // namespace
}  // namespace cuda

template <class T>
void expand_segments(Cuda& call, const Segments& segments, const T* x, T* out) {
  using namespace cuda;
  const Extent extent = extent_of(segments.rows * segments.width, Outputs<T, 1>{out});
  constexpr int kStepSize = kThreads * kPackSize<T>;
  const int steps =
      lesser(greater(extent.size / kStepSize / kEnoughExpandBlocks, kFewestExpandSteps), kMostExpandSteps);
  const int64_t blocks = ceil_div(extent.size, steps * kStepSize);
  const ExpandPlan plan{
      segments, segments.width, extent.size, extent.whole_end, ceil_div(segments.count, blocks), steps * kStepSize};
  call.launch(segments.width < kPackSize<T> ? expand_kernel<T, true> : expand_kernel<T, false>, blocks, kThreads, plan,
              x, out);
}

#define INSTANTIATE(T) template void expand_segments(Cuda&, const Segments&, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
