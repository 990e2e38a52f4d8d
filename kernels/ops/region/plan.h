// What all tasks of one run of a region share: its sizes, and the shape of its tiles.
#pragma once

#include "ops/region/moves.h"
#include "primitives/cpu/workers.h"

namespace ort_ops::region {

// Elements: a program's live registers then stay in the first-level cache.
constexpr int kTile = 1024, kSquareTile = 32;

// The loops that make up a tile's row count as one here.
struct Plan {
  Plan(const Program& program, const Bound& bound) : program(program), bound(bound) {
    const size_t inner = program.loops.size() - program.column_loops;
    extents.assign(inner + 1, 1);
    for (size_t loop = 0; loop < program.loops.size(); ++loop) extents[lesser(loop, inner)] *= extent_of(loop);
    for (size_t at = 0; at < program.indices.size(); at += 1 + program.variables()) add_index(&program.indices[at]);
    bool turns = false;
    for (const Instruction& each : program.instructions) {
      if (ElementType(each.type) != ElementType::kFloat32 || each.op == Op::kConvert) width = 8;
      working_instructions += !each.is_steady;
      turns |= each.index >= 0 && std::abs(step(each.index, inner)) > 8 && step(each.index, inner - 1) == 1;
    }
    const int most = turns && program.column_loops == 1 ? kSquareTile : kTile;
    columns = lesser(cpu::Pieces::even(extents[inner], most, 16).size, extents[inner]);
    rows = lesser(kTile / columns, extents[inner - 1]);
  }

  int64_t extent_of(size_t loop) const { return bound.sizes[program.loops[loop].extent]; }
  int64_t constant(int64_t index) const { return step(index, -1); }
  int64_t step(int64_t index, int64_t variable) const {
    return steps_[index * (1 + extents.size() + program.derived.size()) + 1 + variable];
  }
  const Spread* spread(int64_t index) const { return spreads_[index].offsets.empty() ? nullptr : &spreads_[index]; }

  // In words. The odd line keeps the registers out of each other's cache sets.
  int64_t register_size() const { return ceil_div(rows * columns * width, 64) * 8 + 8; }
  int64_t memory() const {
    return (program.registers + 1) * register_size() + (program.derived.size() + 1) * rows + extents.size() +
           2 * program.registers + program.instructions.size();
  }

  const Program& program;
  const Bound& bound;
  std::vector<int64_t> extents;
  int rows, columns, width = 4, working_instructions = 0;

 private:
  void add_index(const int64_t* slots) {
    const size_t loops = program.loops.size(), inner = extents.size() - 1;
    for (size_t at = 0; at <= program.variables(); ++at) {
      if (at <= inner || at >= loops) steps_.push_back(bound.sizes[slots[at]]);
    }
    Spread& spread = spreads_.emplace_back();
    bool is_even = true;
    for (size_t loop = inner + 1; loop < loops; ++loop) {
      is_even &= bound.sizes[slots[loop]] == bound.sizes[slots[loop + 1]] * extent_of(loop);
    }
    for (int64_t column = 0; !is_even && column < extents[inner]; ++column) {
      int64_t offset = 0, rest = column;
      for (size_t loop = loops; loop-- > inner; rest /= extent_of(loop)) {
        offset += rest % extent_of(loop) * bound.sizes[slots[loop + 1]];
      }
      spread.offsets.push_back(offset);
      spread.least = lesser(spread.least, offset), spread.most = greater(spread.most, offset);
    }
  }

  std::vector<int64_t> steps_;
  std::vector<Spread> spreads_;
};

}  // namespace ort_ops::region
