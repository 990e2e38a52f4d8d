#include "primitives/segments.h"

#include <algorithm>
#include <cinttypes>

namespace ort_ops {

void check_offsets(const int64_t* offsets, int64_t count, int64_t rows) {
  if (offsets[0] != 0) fail("Offsets[0] is %" PRId64 ", but offsets must start at 0. %s", offsets[0], kLengthsAdvice);
  const int64_t index = std::is_sorted_until(offsets, offsets + count + 1) - offsets;
  if (index <= count) {
    fail("Offsets[%" PRId64 "] is %" PRId64 ", but offsets must never decrease, and the one before is %" PRId64 ".",
         index, offsets[index], offsets[index - 1]);
  }
  if (offsets[count] != rows) {
    fail("Offsets[%" PRId64 "] is %" PRId64 ", but the last offset must equal the number of rows, %" PRId64 ".", count,
         offsets[count], rows);
  }
}

Segments segments_of(const Tensor& like, int64_t rows, const Tensor& offsets, bool on_host) {
  like.require_rank_at_least(1);
  offsets.require_rank(1);
  if (offsets.rows() == 0) fail("Offsets is empty, but needs at least the entry 0.");
  const Segments segments{offsets.data<int64_t>(), offsets.rows() - 1, rows, like.row_size()};
  if (on_host) check_offsets(segments.offsets, segments.count, rows);
  return segments;
}

Segments segments_of(const Tensor& x, const Tensor& offsets, bool on_host) {
  x.require_rank_at_least(1);
  return segments_of(x, x.rows(), offsets, on_host);
}

int64_t stated_rows(const Tensor& rows) {
  rows.require_rank(0);
  const int64_t count = *rows.data<int64_t>();
  if (count < 0) fail("%s is %" PRId64 ", but must not be negative.", rows.name, count);
  return count;
}

}  // namespace ort_ops
