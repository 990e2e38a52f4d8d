// Reads offsets that nobody has checked. Whatever those hold, a search finds a sequence that exists.
#pragma once

#include "primitives/cuda/fold.cuh"
#include "primitives/segments.h"

namespace ort_ops::cuda {

__device__ __forceinline__ bool has_valid_ends(const Segments& segments) {
  return (segments.offsets[0] == 0) & (segments.offsets[segments.count] == segments.rows);
}

// The last sequence in [0, count) that starts at or before `row`. A whole warp searches, 32 places at a time.
__device__ __forceinline__ int64_t find_sequence_as_warp(const Segments& segments, int64_t row) {
  int64_t first = 0, count = segments.count;
  while (count > 1) {
    const int64_t step = (count + kWarpSize - 1) >> kWarpSizeLog2, probe = threadIdx.x % kWarpSize * step;
    const bool starts_before = probe < count && segments.offsets[first + probe] <= row;
    const int64_t skipped = (__popc(__ballot_sync(kAllLanes, starts_before) | 1) - 1) * step;
    first += skipped;
    count = lesser(step, count - skipped);
  }
  return first;
}

// The last sequence in [low, high] that starts at or before `row`.
__device__ __forceinline__ uint32_t search(const int64_t* offsets, uint32_t low, uint32_t high, int64_t row) {
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    if (__ldg(offsets + middle) <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace ort_ops::cuda
