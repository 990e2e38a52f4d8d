// Writes ragged rows of one element each. The end of a loop over a short sequence cannot be foreseen, so each sequence
// writes whole vectors, and the next one overwrites the excess.
#pragma once

#include <algorithm>

#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"
#include "primitives/cpu/isa.h"
#include "primitives/segments.h"

namespace ort_ops::cpu::ragged {

// The rows of one sequence that lie in a window of the output. There may be none.
template <class T>
struct Stretch {
  static constexpr int kLanes = 16;

  T* to;  // has room for kLanes more than `rows`
  int64_t row, rows;

  void fill(T value) const {
    int64_t done = 0;
    do {
      for (int lane = 0; lane < kLanes; ++lane) to[done + lane] = value;
    } while ((done += kLanes) < rows);
  }

  // A row outside the stretch lands in the excess.
  void set(int64_t at, T value) const { to[std::min<uint64_t>(at - row, rows)] = value; }
};

// Calls `fill(sequence, stretch)`. Tasks share out the output rather than the sequences, so lengths do not matter.
template <class T, class Fill>
void write_scalar_rows(Cpu& call, const Segments& segments, T* out, const Fill& fill) {
  constexpr int64_t kWindowSize = 8192 / sizeof(T);
  const int64_t* offsets = segments.offsets;
  const bool streaming = should_stream<T>(segments.rows);
  call.parallel_for(segments.rows, 1, [&](int64_t first, int64_t last) {
    vectorized([&] {
      alignas(64) T window[kWindowSize + Stretch<T>::kLanes];
      int64_t sequence = std::upper_bound(offsets, offsets + segments.count, first) - offsets - 1;
      for (int64_t begin = first; begin < last; begin += kWindowSize) {
        const int64_t end = lesser(begin + kWindowSize, last);
        int64_t row = begin;
        for (; offsets[sequence + 1] < end; row = offsets[++sequence]) {
          fill(sequence, Stretch<T>{window + (row - begin), row, offsets[sequence + 1] - row});
        }
        fill(sequence, Stretch<T>{window + (row - begin), row, end - row});
        write_bytes(window, (end - begin) * sizeof(T), out + begin, streaming);
      }
    });
  });
}

}  // namespace ort_ops::cpu::ragged
