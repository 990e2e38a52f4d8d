#include <algorithm>

#include "primitives/cpu/loops.h"
#include "primitives/cpu/scalar_rows.h"

namespace ort_ops {
namespace {

// Writes `count` elements of endless copies of `row`, starting at `column`.
template <class T>
void repeat_row(const T* row, int64_t width, int64_t column, int64_t count, T* to) {
  const int64_t head = lesser(width - column, count);
  std::copy_n(row + column, head, to);
  std::copy_n(row, lesser(column, count - head), to + head);
  cpu::repeat_period(to, width, count);
}

}  // namespace

// Tasks share out the output rather than the sequences, so their lengths do not matter.
template <class T>
void expand_segments(Cpu& call, const Segments& segments, const T* x, T* out) {
  if (segments.width == 1) {
    return cpu::ragged::write_scalar_rows(call, segments, out, [=](int64_t i, auto stretch) { stretch.fill(x[i]); });
  }
  constexpr int64_t kBufferSize = 8192 / sizeof(T);
  const int64_t width = segments.width, size = segments.rows * width;
  const int64_t* offsets = segments.offsets;
  const bool streaming = cpu::should_stream<T>(size);
  call.parallel_for(size, 1, [&](int64_t first, int64_t last) {
    alignas(64) T buffer[kBufferSize];
    int64_t sequence = std::upper_bound(offsets, offsets + segments.count, first / width) - offsets - 1;
    for (int64_t begin = first; begin < last; begin += kBufferSize) {
      const int64_t end = lesser(begin + kBufferSize, last);
      T* to = streaming ? buffer : out + begin;
      int64_t column = begin % width;
      for (int64_t i = begin; i < end; column = 0) {
        while (offsets[sequence + 1] * width <= i) ++sequence;
        const int64_t stop = lesser(offsets[sequence + 1] * width, end);
        repeat_row(x + sequence * width, width, column, stop - i, to + (i - begin));
        i = stop;
      }
      if (streaming) cpu::write_bytes(buffer, (end - begin) * sizeof(T), out + begin, true);
    }
  });
}

#define INSTANTIATE(T) template void expand_segments(Cpu&, const Segments&, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
