#include "common/segments.h"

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

}  // namespace ort_ops
