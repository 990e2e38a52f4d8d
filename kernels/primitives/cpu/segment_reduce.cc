#include "primitives/cpu/segment_reduce.h"

namespace ort_ops::cpu::ragged {

SegmentWork::SegmentWork(const Segments& segments, int block_size)
    : width(segments.width), slabs(ceil_div(width, kSlabWidth)), block_rows(block_size / lesser(width, kSlabWidth)) {
  // Small groups stay in the first-level cache.
  const int64_t usual_rows = block_rows / 8;
  for (int64_t sequence = 0; sequence < segments.count;) {
    const int64_t* starts = segments.offsets + sequence;
    if (starts[1] - starts[0] > block_rows) {
      for (int64_t row = starts[0]; row < starts[1]; row += block_rows) {
        parts.push_back({sequence, row, static_cast<int>(lesser(block_rows, starts[1] - row))});
      }
      ++sequence;
      continue;
    }
    const int64_t most = lesser(segments.count - sequence, usual_rows);
    const int count = std::upper_bound(starts + 2, starts + most + 1, starts[0] + usual_rows) - starts - 1;
    groups.emplace_back(sequence, count);
    sequence += count;
  }
}

}  // namespace ort_ops::cpu::ragged
