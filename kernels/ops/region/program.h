// A region as the CPU runs it; ort_ops/regions/cpu_program.py writes these tables.
#pragma once

#include <vector>

#include "plugin/types.h"

namespace ort_ops::region {

// clang-format off
enum class Op : int64_t {
  kConstant, kLoad, kPosition, kInside, kStore, kSumInto, kMaximumInto, kMinimumInto, kConvert, kRoundTo, kWhere,
  kAdd, kSubtract, kMultiply, kDivide, kMod, kMaximum, kMinimum, kPower, kLess, kLessEqual, kEqual, kNormalDistribution,
  kNegative, kAbsolute, kNot, kSqrt, kExp, kLog, kSigmoid, kTanh, kErf, kFloor, kRint, kSin, kCos,
  // Of float32 alone. The first does the two operations in `detail` in turn, and the second is a comparison and kWhere.
  kPair, kChoose
};
// clang-format on

struct Loop {
  int64_t extent, is_reduced;
};

// A variable that is no loop: an index divided by the size, or with a buffer, the position that it holds there.
struct Derived {
  int64_t buffer, index, size;
};

struct Instruction {
  Op op;
  int64_t type;       // that it computes in; -1 stands for none in the fields below
  int64_t is_steady;  // its result is the same in each row, and has a register to itself
  int64_t result, operands[4];
  int64_t detail;  // a constant's bits, a buffer, or the type to convert or round to
  int64_t index;

  bool folds() const { return op >= Op::kSumInto && op <= Op::kMinimumInto; }
};

struct Program {
  int64_t registers = 0;
  int64_t column_loops = 1;  // how many of the innermost make up a row of a tile
  std::vector<Loop> loops;   // from the outside in; more than those
  std::vector<Derived> derived;
  std::vector<int64_t> indices;  // each a constant, and a step for each loop and derived variable
  std::vector<Instruction> instructions;

  size_t variables() const { return loops.size() + derived.size(); }
};

}  // namespace ort_ops::region
