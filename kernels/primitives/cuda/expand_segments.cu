// Blocks share out the flat output rather than the sequences, so neither lengths nor the width affect the stores.
// A block first notes the sequence of each of its rows in shared memory, and then copies.
#include "primitives/cuda/loops.cuh"
#include "primitives/cuda/offsets.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kMostTileRows = 4096;
constexpr int kMostExpandSteps = 4;
constexpr int kMostSmallUnitSteps = 16;  // they leave less time to hide a block's search
constexpr int kEnoughExpandBlocks = 1024;
constexpr int kExpandSlots = 4;

// Values are only copied, so sizes are in units: the largest power of two, up to a pack, that divides a row's bytes.
struct ExpandPlan {
  Segments segments;
  Divisor<int64_t> width;
  Divisor<int> short_width;  // rows longer than a tile are as good as a tile long, which keeps positions to 32 bits
  Extent extent;
  int64_t checks_per_block;
  int tile_size;
  uint4 nans;
};

// The first and last sequence that a block's rows belong to.
struct Span {
  int64_t first, last;

  // False if the offsets are bad. Besides those that it needs, each block checks its share of all of them.
  template <class Unit>
  __device__ bool find(const ExpandPlan& plan, const Unit* x, int64_t first_row, int rows) {
    const Segments& segments = plan.segments;
    bool valid = segments.count > 0;
    if (threadIdx.x < 2 * kWarpSize) {
      const bool for_first = threadIdx.x < kWarpSize;
      const int64_t sequence = find_sequence_as_warp(segments, for_first ? first_row : first_row + rows - 1);
      if (threadIdx.x % kWarpSize == 0) (for_first ? first : last) = sequence;
    } else {
      const int64_t share = blockIdx.x * plan.checks_per_block;
      valid &= has_valid_ends(segments) & are_sorted(segments, share, share + plan.checks_per_block, 2 * kWarpSize);
    }
    if (!__syncthreads_and(valid)) return false;
    // X is on its way while the table is filled. Otherwise each new sequence would wait for memory in turn.
    const int64_t line = first * segments.width + threadIdx.x * (128 / sizeof(Unit));
    if (segments.width <= plan.tile_size && line < (last + 1) * segments.width) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(x + line));
    }
    valid = (segments.offsets[first] <= first_row) & (segments.offsets[last + 1] >= first_row + rows);
    return __syncthreads_and(valid & (first <= last) & are_sorted(segments, first, last + 1, 0));
  }

 private:
  // This thread's part of checking that the sequences in [begin, end) have no negative length.
  __device__ static bool are_sorted(const Segments& segments, int64_t begin, int64_t end, int first_thread) {
    bool sorted = true;
#pragma unroll 1
    for (int64_t i = begin + threadIdx.x - first_thread; i < lesser(end, segments.count);
         i += kThreads - first_thread) {
      sorted &= segments.offsets[i] <= segments.offsets[i + 1];
    }
    return sorted;
  }
};

// Which sequences the rows from `first_row` on belong to, counted from `first`.
struct alignas(16) RowTable : Span {
  uint32_t sequences[kMostTileRows + 2];

  template <class Unit>
  __device__ bool fill(const ExpandPlan& plan, const Unit* x, int64_t first_row, int rows) {
    if (!find(plan, x, first_row, rows)) return false;
    const Segments& segments = plan.segments;
    const auto tile_row = [&](int64_t index) {
      const int64_t row = segments.offsets[lesser(index, last + 1)];
      return static_cast<int>(lesser(greater(row, first_row) - first_row, rows));
    };
    // Where sequences are few, several threads fill each.
    constexpr int kThreadsLog2 = floor_log2(kThreads);
    const int lanes_log2 = lesser(greater(__clzll(last - first) - (64 - kThreadsLog2), 0), kWarpSizeLog2);
    const int lane = threadIdx.x & ((1 << lanes_log2) - 1);
#pragma unroll 1
    for (int64_t base = first; base <= last; base += kThreads >> lanes_log2) {
      const int64_t sequence = base + (threadIdx.x >> lanes_log2);
      const int begin = tile_row(sequence), end = tile_row(sequence + 1);
      const int alone_end = lesser(end, begin + (2 * kWarpSize << lanes_log2));
      const uint32_t value = sequence - first;
#pragma unroll 1
      for (int row = begin + lane; row < alone_end; row += 1 << lanes_log2) sequences[row] = value;
      // The whole warp helps with what is left of a long one.
      for (unsigned left = __ballot_sync(kAllLanes, lane == 0 && alone_end < end); left; left &= left - 1) {
        const int owner = __ffs(left) - 1, its_end = __shfl_sync(kAllLanes, end, owner);
        const uint32_t its_value = __shfl_sync(kAllLanes, value, owner);
#pragma unroll 1
        for (int row = __shfl_sync(kAllLanes, alone_end, owner) + threadIdx.x % kWarpSize; row < its_end;
             row += kWarpSize) {
          sequences[row] = its_value;
        }
      }
    }
    __syncthreads();
    return true;
  }
};

// kWindows is for rows of 2-byte units that are at least a pack long, which would be slow to read one by one.
template <class Unit, bool kWindows>
__global__ void __launch_bounds__(kThreads) expand_kernel(ExpandPlan plan, const Unit* x, Unit* out) {
  constexpr int kSize = kPackSize<Unit>;
  __shared__ RowTable table;
  const int64_t begin = int64_t{blockIdx.x} * plan.tile_size, width = plan.segments.width;
  const int size = lesser(plan.tile_size, plan.extent.size - begin), short_width = plan.short_width.value();
  int64_t first_row = begin;
  const int64_t first_column = plan.width.split(first_row);
  const int start = short_width - lesser(width - first_column, short_width);
  const bool valid = table.fill(plan, x, first_row, plan.short_width.quotient(start + size - 1) + 1);

  const Unit* first_source = x + table.first * width;
  const auto source = [&](int position, int& column) {
    int row = start + position;
    column = plan.short_width.split(row);
    return first_source + table.sequences[row] * width + (row == 0 ? first_column - start : 0) + column;
  };
  const auto read = [&](int position) {
    Pack<Unit> pack{};
    int column;
    if constexpr (kWindows) {
      pack = Window<Unit>::load(source(position, column)).cut();
      const int in_this_row = short_width - column;
      if (in_this_row < kSize) {
        const Unit* next_row = source(position + in_this_row, column) - in_this_row;
#pragma unroll
        for (int i = 1; i < kSize; ++i) {
          if (i >= in_this_row) pack.set(i, next_row[i]);
        }
      }
    } else if (width == 1) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack.set(i, __ldg(first_source + table.sequences[position + i]));
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack.set(i, __ldg(source(position + i, column)));
    }
    return pack;
  };

  const auto read_slowly = [&](int position) {
    Pack<Unit> pack = bit_cast<Pack<Unit>>(plan.nans);
#pragma unroll 1
    for (int i = 0, column; valid && i < kSize; ++i) pack.push(*source(lesser(position + i, size - 1), column));
    return pack;
  };
  out += begin;
  int position = threadIdx.x * kSize;
  const int fast_size = valid && plan.extent.whole_end > 0 ? size : 0;
  // A window reaches up to two packs ahead, which from X's last two rows might be out of bounds.
  const bool near_end = kWindows && table.last + 2 >= plan.segments.count;
  const Unit* last_window = x + plan.segments.count * width - 2 * kSize;
  constexpr int kStride = kThreads * kSize;
#pragma unroll 1
  for (; !near_end && position + (kExpandSlots - 1) * kStride + kSize <= fast_size;
       position += kExpandSlots * kStride) {
    Pack<Unit> packs[kExpandSlots];
#pragma unroll
    for (int slot = 0; slot < kExpandSlots; ++slot) packs[slot] = read(position + slot * kStride);
#pragma unroll
    for (int slot = 0; slot < kExpandSlots; ++slot)
      packs[slot].template store<Caching::kStreaming>(out + position + slot * kStride);
  }
#pragma unroll 1
  for (int column; position < size; position += kStride) {
    if (position + kSize <= fast_size && !(near_end && source(position, column) > last_window)) {
      read(position).template store<Caching::kStreaming>(out + position);
    } else {
      read_slowly(position).store_some(out + position, size - position);
    }
  }
}

// For rows of one small unit, where a table entry per row would outweigh the row. The table here has an entry per
// strip of rows, which lets a block take enough rows to hide its search.
template <class Unit>
__global__ void __launch_bounds__(kThreads) expand_scalars_kernel(ExpandPlan plan, const Unit* x, Unit* out) {
  constexpr int kSize = kPackSize<Unit>;
  __shared__ Span span;
  __shared__ uint32_t strip_starts[kThreads + 1];
  const int64_t begin = int64_t{blockIdx.x} * plan.tile_size;
  const int size = lesser(plan.tile_size, plan.extent.size - begin), strip_log2 = 31 - __clz(plan.tile_size / kThreads);
  const bool valid = span.find(plan, x, begin, size);
  const int64_t* offsets = plan.segments.offsets + span.first;
  const Unit* values = x + span.first;
  if (valid) {
    const uint32_t last = span.last - span.first;
    strip_starts[threadIdx.x] = search(offsets, 0, last, begin + (threadIdx.x << strip_log2));
    if (threadIdx.x == 0) strip_starts[kThreads] = last;
  }
  __syncthreads();

  const auto read = [&](int position) {
    const int64_t row = begin + position;
    const uint32_t highest = strip_starts[(position >> strip_log2) + 1];
    uint32_t sequence = search(offsets, strip_starts[position >> strip_log2], highest, row);
    const auto rows_left = [&] { return static_cast<int>(lesser(__ldg(offsets + sequence + 1) - row, kSize)); };
    int end = rows_left();
    Unit value = __ldg(values + sequence);
    Pack<Unit> pack{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i > 0 && i >= end && sequence < highest) {
        sequence =
            search(offsets, sequence + 1, __ldg(offsets + sequence + 2) > row + i ? sequence + 1 : highest, row + i);
        end = rows_left();
        value = __ldg(values + sequence);
      }
      pack.set(i, value);
    }
    return pack;
  };
#pragma unroll 1
  for (int position = threadIdx.x * kSize; position < size; position += kThreads * kSize) {
    const Pack<Unit> pack = valid ? read(position) : bit_cast<Pack<Unit>>(plan.nans);
    if (begin + position < plan.extent.whole_end) {
      pack.template store<Caching::kStreaming>(out + begin + position);
    } else {
      pack.store_some(out + begin + position, size - position);
    }
  }
}

template <class Unit>
void expand_in_units(Cuda& call, Segments segments, const void* x, void* out, uint4 nans) {
  constexpr int kSize = kPackSize<Unit>, kStepSize = kThreads * kSize;
  const int64_t width = segments.width /= sizeof(Unit);
  const Extent extent = extent_of(segments.rows * width, Outputs<Unit, 1>{static_cast<Unit*>(out)});
  const bool scalars = width == 1 && sizeof(Unit) <= 4;
  const int64_t table_steps = scalars ? kMostSmallUnitSteps : kMostTileRows * lesser(width, kStepSize) / kStepSize;
  const int64_t most_steps = lesser(table_steps, kSize == 1 ? kMostExpandSteps : kMostSmallUnitSteps);
  const int steps = lesser(ceil_div(extent.size, kStepSize * kEnoughExpandBlocks), most_steps);
  const int whole_slots = steps < kExpandSlots ? steps : steps - steps % kExpandSlots;
  const int tile_size = kStepSize * (scalars ? 1 << floor_log2(steps) : whole_slots);
  const int64_t blocks = ceil_div(extent.size, tile_size);
  const ExpandPlan plan{segments,  width, lesser(width, tile_size), extent, ceil_div(segments.count, blocks),
                        tile_size, nans};
  auto kernel = width >= kSize && is_aligned(x) ? expand_kernel<Unit, sizeof(Unit) == 2> : expand_kernel<Unit, false>;
  if constexpr (sizeof(Unit) <= 4) kernel = scalars ? expand_scalars_kernel<Unit> : kernel;
  call.launch(kernel, blocks, kThreads, plan, static_cast<const Unit*>(x), static_cast<Unit*>(out));
}

}  // namespace
}  // namespace cuda

template <class T>
void expand_segments(Cuda& call, const Segments& segments, const T* x, T* out) {
  if (segments.count > UINT32_MAX) fail("On CUDA there can be at most %u sequences.", UINT32_MAX);
  T nans[cuda::kPackSize<T>];
  for (T& value : nans) value = narrow<T>(not_a_number<Wide<T>>());
  uint4 nan_pack;
  memcpy(&nan_pack, nans, sizeof(nans));

  Segments in_bytes = segments;
  in_bytes.width *= sizeof(T);
  const uintptr_t bits = in_bytes.width | reinterpret_cast<uintptr_t>(x) | reinterpret_cast<uintptr_t>(out);
  const auto expand = bits % 16 == 0  ? cuda::expand_in_units<uint4>
                      : bits % 8 == 0 ? cuda::expand_in_units<uint64_t>
                      : bits % 4 == 0 ? cuda::expand_in_units<uint32_t>
                                      : cuda::expand_in_units<uint16_t>;
  expand(call, in_bytes, x, out, nan_pack);
}

#define INSTANTIATE(T) template void expand_segments(Cuda&, const Segments&, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
