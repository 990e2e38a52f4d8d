// Blocks share out the elements that are written, so neither lengths nor repeats affect the stores.
#include "ops/sequence_repeat/cuda_plan.cuh"
#include "plugin/registry.h"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/offsets.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kRepeatThreads = 256, kMostSteps = 8, kEnoughBlocks = 1024;

// Finds the sequence of each position that a block writes. Sequence i starts at `starts[i] * scale`.
struct Finder {
  Segments starts;
  Divisor<int64_t> scale;
  int64_t size;
  int block_size;

  __device__ int64_t begin() const { return int64_t{blockIdx.x} * block_size; }
  __device__ int64_t end() const { return lesser(begin() + block_size, size); }

  // Returns a function from a position to its sequence. For the whole block.
  __device__ auto prepared() const {
    __shared__ int64_t ends[2];
    if (threadIdx.x < 2 * kWarpSize) {
      const int64_t found =
          find_sequence_as_warp(starts, scale.quotient(threadIdx.x < kWarpSize ? begin() : end() - 1));
      if (threadIdx.x % kWarpSize == 0) ends[threadIdx.x / kWarpSize] = found;
    }
    __syncthreads();
    return [this, first = ends[0], last = static_cast<uint32_t>(ends[1] - ends[0])](int64_t position) {
      return first + search(starts.offsets + first, 0, last, scale.quotient(position));
    };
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

// Values are only copied, so the width is in units, of up to a pack.
template <class Unit>
__global__ void __launch_bounds__(kRepeatThreads)
    repeat_kernel(Finder finder, Copies copies, const Unit* x, Unit* out) {
  constexpr int kSize = kPackSize<Unit>;
  const int64_t width = copies.segments.width;
  const auto find = finder.prepared();
#pragma unroll 1
  for (int64_t position = finder.begin() + threadIdx.x * kSize; position < finder.end();
       position += kRepeatThreads * kSize) {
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
  }
}

template <class T>
__global__ void fill_with_nan(int64_t size, T* out) {
  const int64_t position = int64_t{blockIdx.x} * kRepeatThreads + threadIdx.x;
  if (position < size) out[position] = narrow<T>(not_a_number<Wide<T>>());
}

// Where the copies of one unit of X are in Out.
struct Places {
  int64_t first, period, count;
};

// A thread takes a pack of X at a time, or several smaller units that lie a warp apart.
template <class Unit>
constexpr int kSlots = sizeof(Unit) == sizeof(uint4) ? 1 : 4;

// Calls `visit(position, places)` for this thread's units of X, with the places of each slot's copies.
template <class Unit, class Visit>
__device__ __forceinline__ void for_originals(const Finder& finder, const Copies& copies, Visit visit) {
  const auto find = finder.prepared();
  const int64_t width = copies.segments.width, *offsets = copies.segments.offsets;
  const int share = finder.block_size / (kRepeatThreads / kWarpSize);
  const int64_t begin = finder.begin() + threadIdx.x / kWarpSize * share, end = lesser(begin + share, finder.size);
  // Stepping to the next sequence a few times is quicker than a search, unless they are tiny.
  const int most_hops = finder.size >= copies.segments.count * (kWarpSize / 2) ? 4 : 0;
  int64_t sequence = -1, sequence_end = 0;
  Places shifted{};
#pragma unroll 1
  for (int64_t position = begin + threadIdx.x % kWarpSize; position < end; position += kSlots<Unit> * kWarpSize) {
    Places places[kSlots<Unit>] = {};
#pragma unroll
    for (int slot = 0; slot < kSlots<Unit>; ++slot) {
      const int64_t at = position + slot * kWarpSize;
      if (at >= end) break;
      if (at >= sequence_end) {
        int64_t start;
        int hops = sequence < 0 ? 0 : most_hops;
#pragma unroll 1
        do {
          start = sequence_end, ++sequence;
          if (hops-- == 0) sequence = find(at), start = offsets[sequence] * width;
          sequence_end = offsets[sequence + 1] * width;
        } while (at >= sequence_end);
        shifted = {copies.first_row(sequence) * width - start, sequence_end - start, copies.count_of(sequence)};
      }
      places[slot] = {shifted.first + at, shifted.period, shifted.count};
    }
    visit(position, places);
  }
}

// For a scalar Repeats, which gives every unit the same work. X is read once, however far apart its copies are.
template <class Unit>
__global__ void __launch_bounds__(kRepeatThreads)
    scatter_copies(Finder finder, Copies copies, const Unit* x, Unit* out) {
  for_originals<Unit>(finder, copies, [&](int64_t position, const auto& places) {
    Unit values[kSlots<Unit>];
#pragma unroll
    for (int slot = 0; slot < kSlots<Unit>; ++slot) {
      if (places[slot].count > 0) values[slot] = __ldg(x + position + slot * kWarpSize);
    }
#pragma unroll
    for (int slot = 0; slot < kSlots<Unit>; ++slot) {
      Unit* target = out + places[slot].first;
#pragma unroll 1
      for (int left = places[slot].count; left > 0; --left, target += places[slot].period) *target = values[slot];
    }
  });
}

// The width is in units, which are packs or elements.
template <class T, class Unit>
__global__ void __launch_bounds__(kRepeatThreads)
    add_copies_kernel(Finder finder, Copies copies, int64_t rows, const Unit* d_out, Unit* dx) {
  using A = Wide<T>;
  constexpr int kSize = sizeof(Unit) / sizeof(T), kCount = kSlots<Unit>, kAtOnce = 4;
  const auto rounded = [](const A(&values)[kSize]) {
    if constexpr (kSize == 1) {
      return narrow<T>(values[0]);
    } else {
      return bit_cast<Unit>(Pack<T>::rounded(values));
    }
  };
  if (copies.totals[0] != rows) {
    A nans[kSize];
    for (A& value : nans) value = not_a_number<A>();
    for (int64_t i = finder.begin() + threadIdx.x; i < finder.end(); i += kRepeatThreads) dx[i] = rounded(nans);
    return;
  }
  for_originals<Unit>(finder, copies, [&](int64_t position, auto& places) {
    A sums[kCount][kSize] = {}, lost[kCount][kSize] = {};
#pragma unroll 1
    for (bool goes_on = true; goes_on;) {
      Unit loaded[kCount][kAtOnce] = {};
      goes_on = false;
#pragma unroll
      for (int slot = 0; slot < kCount; ++slot) {
        Places& left = places[slot];
        const int count = lesser(left.count, kAtOnce);
#pragma unroll
        for (int copy = 0; copy < kAtOnce; ++copy, left.first += left.period) {
          if (copy < count) loaded[slot][copy] = d_out[left.first];
        }
        goes_on |= (left.count -= count) > 0;
      }
#pragma unroll
      for (int slot = 0; slot < kCount; ++slot) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          // What an addition to the sum rounds away goes into the next.
          A &sum = sums[slot][i], more = lost[slot][i], earlier = sum;
#pragma unroll
          for (const Unit& unit : loaded[slot]) {
            if constexpr (kSize == 1) {
              more += widen(unit);
            } else {
              more += widen(bit_cast<Pack<T>>(unit).get(i));
            }
          }
          sum += more;
          if (goes_on) lost[slot][i] = sum - sum == 0 ? more - (sum - earlier) : 0;
        }
      }
    }
#pragma unroll
    for (int slot = 0; slot < kCount; ++slot) {
      if (position + slot * kWarpSize < finder.size) dx[position + slot * kWarpSize] = rounded(sums[slot]);
    }
  });
}

template <class T, class Unit>
void add_in_units(Cuda& call, Copies copies, int64_t rows, const T* d_out, T* dx) {
  const Segments& segments = copies.segments;
  const int64_t width = copies.segments.width /= sizeof(Unit) / sizeof(T);
  launch_finding(call, add_copies_kernel<T, Unit>, segments.offsets, segments.count, width, segments.rows * width,
                 kSlots<Unit>, copies, rows, reinterpret_cast<const Unit*>(d_out), reinterpret_cast<Unit*>(dx));
}

template <class Unit>
void repeat_in_units(Cuda& call, Copies copies, int64_t rows, const void* x, void* out) {
  constexpr int64_t kMostScattered = 64, kLongUnits = 1 << 18;
  const Segments& segments = copies.segments;
  const int64_t width = copies.segments.width /= sizeof(Unit), repeats = rows / segments.rows;
  // Scattered small units fill memory sectors only in part, which is worth it if the cache would forget a sequence.
  const bool scatters = sizeof(Unit) == sizeof(uint4) || segments.rows * width / segments.count >= kLongUnits;
  if (scatters && copies.is_uniform && repeats <= kMostScattered) {
    launch_finding(call, scatter_copies<Unit>, segments.offsets, segments.count, width, segments.rows * width,
                   kSlots<Unit>, copies, static_cast<const Unit*>(x), static_cast<Unit*>(out));
  } else {
    launch_finding(call, repeat_kernel<Unit>, copies.is_uniform ? segments.offsets : copies.first_rows, segments.count,
                   copies.is_uniform ? repeats * width : width, rows * width, kPackSize<Unit>, copies,
                   static_cast<const Unit*>(x), static_cast<Unit*>(out));
  }
}

}  // namespace
}  // namespace cuda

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
  const bool in_packs = copies.segments.width % kPackSize<T> == 0 && is_aligned(d_out) && is_aligned(dx);
  (in_packs ? add_in_units<T, uint4> : add_in_units<T, T>)(call, copies, rows, d_out, dx);
}

static const Registration<Cuda, SequenceRepeat, SequenceRepeatGrad> registration;

}  // namespace ort_ops
