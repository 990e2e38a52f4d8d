// The instructions that go between a tile and memory.
#pragma once

#include "ops/region/definition.h"
#include "primitives/integers.h"

namespace ort_ops::region {

inline int size_of(ElementType type) {
  if (type == ElementType::kFloat32 || type == ElementType::kInt32) return 4;
  if (type == ElementType::kFloat16 || type == ElementType::kBFloat16) return 2;
  return type == ElementType::kFloat64 || type == ElementType::kInt64 ? 8 : 1;
}

struct Spread {
  std::vector<int64_t> offsets;
  int64_t least, most;
};

// Where the elements of a tile are, as positions in a buffer.
struct Places {
  int rows, columns;
  int64_t first, row_step, column_step;
  const int64_t* starts;           // of the rows, if they are not evenly spaced
  const Spread* spread = nullptr;  // likewise for the columns

  int64_t offset(int column) const { return spread ? spread->offsets[column] : column * column_step; }
  int64_t least_offset() const { return spread ? spread->least : lesser(0, offset(columns - 1)); }
  int64_t most_offset() const { return spread ? spread->most : greater(0, offset(columns - 1)); }
  int64_t start(int row) const { return starts ? starts[row] : first + row * row_step; }
  bool is_dense() const { return !starts && !spread && column_step == 1 && (rows == 1 || row_step == columns); }
};

// Returns where the elements are: in the buffer itself, or else in `space`. Those outside the buffer are 0, since a
// branch that is not taken is evaluated too.
const void* load(const Instruction& instruction, const Buffer& buffer, Places places, void* space);

// For kConstant, kPosition and kInside.
void fill(const Instruction& instruction, Places places, void* space);

void store(const Instruction& instruction, const void* values, Places places, const Buffer& buffer);

// A reduction's totals are float64 or int64, and start from `clear`. `space` is a register's worth.
void clear(const Instruction& instruction, void* totals, int64_t count);
void fold(const Instruction& instruction, const void* values, Places places, void* totals, void* space);
// Folds `parts` sets of totals, for the buffer's elements in this range.
void finish(const Instruction& instruction, const void* totals, int64_t parts, const Buffer& buffer, int64_t begin,
            int64_t end);

}  // namespace ort_ops::region
