// Walks one task's share of a region's loops, a tile at a time, and runs the program on each.
#pragma once

#include "ops/region/arithmetic.h"
#include "ops/region/plan.h"

namespace ort_ops::region {

class Task {
 public:
  // Takes `turns` of the loop `cut`. `totals` has an entry for each instruction.
  Task(const Plan& plan, size_t cut, cpu::Span turns, void* const* totals, int64_t part, int64_t* memory)
      : plan_(plan), program_(plan.program), cut_(cut), turns_(turns), totals_(totals), part_(part), free_(memory) {
    spaces_ = take((program_.registers + 1) * plan.register_size());
    derived_ = take(program_.derived.size() * plan.rows);
    starts_ = take(plan.rows);
    at_ = take(plan.extents.size());
    registers_ = reinterpret_cast<const void**>(take(program_.registers));
    is_new_ = take(program_.registers);
    seen_ = take(program_.instructions.size());
  }

  void run(size_t loop = 0) {
    const size_t inner = plan_.extents.size() - 1;
    const cpu::Span span = loop == cut_ ? turns_ : cpu::Span{0, plan_.extents[loop]};
    const int64_t stride = loop == inner ? plan_.columns : loop == inner - 1 ? plan_.rows : 1;
    for (at_[loop] = span.first; at_[loop] < span.end(); at_[loop] += stride) {
      const int count = lesser(stride, span.end() - at_[loop]);
      if (loop == inner - 1) rows_ = count, derive();
      loop == inner ? run_tile(count) : run(loop + 1);
    }
  }

 private:
  int64_t* take(int64_t words) { return (free_ += words) - words; }
  void* space(int64_t number) const { return spaces_ + number * plan_.register_size(); }

  // `known` derived variables are taken into account.
  Places places(int64_t index, int rows, int columns, size_t known) {
    if (index < 0) return {rows, columns, 0, 0, 0, nullptr};
    const size_t loops = plan_.extents.size();
    Places found{rows, columns, plan_.constant(index), plan_.step(index, loops - 2), plan_.step(index, loops - 1), {}};
    if (columns > 1) found.spread = plan_.spread(index);
    for (size_t loop = 0; loop < loops; ++loop) found.first += at_[loop] * plan_.step(index, loop);
    for (size_t variable = 0; variable < known; ++variable) {
      const int64_t step = plan_.step(index, loops + variable), *values = derived_ + variable * plan_.rows;
      if (step == 0) continue;
      for (int row = 0; row < rows; ++row) starts_[row] = found.start(row) + step * values[row];
      found.starts = starts_;
    }
    return found;
  }

  void derive() {
    at_[plan_.extents.size() - 1] = 0;
    for (size_t variable = 0; variable < program_.derived.size(); ++variable) {
      const auto [buffer, index, slot] = program_.derived[variable];
      const Places from = places(index, rows_, 1, variable);
      const int64_t size = plan_.bound.sizes[slot];
      int64_t* values = derived_ + variable * plan_.rows;
      if (buffer < 0) {
        for (int row = 0; row < rows_; ++row) {
          const int64_t dividend = from.start(row);
          values[row] = dividend < 0 ? ~(~dividend / size) : dividend / size;  // rounded down
        }
        continue;
      }
      Instruction reading{};
      reading.type = int64_t(ElementType::kInt64);
      const auto* read = static_cast<const int64_t*>(load(reading, plan_.bound.buffers[buffer], from, values));
      for (int row = 0; row < rows_; ++row) {
        values[row] = read[row] >= size || read[row] < -size ? -1 : read[row] + (read[row] < 0 ? size : 0);
      }
    }
  }

  void run_tile(int columns) {
    const bool has_other_shape = columns != columns_;
    columns_ = columns;
    for (size_t number = 0; number < program_.instructions.size(); ++number) {
      const Instruction& each = program_.instructions[number];
      const Places where = places(each.index, each.is_steady ? plan_.rows : rows_, columns, program_.derived.size());
      if (each.is_steady) {
        bool is_new = has_other_shape || where.first != seen_[number];
        for (const int64_t operand : each.operands) is_new |= operand >= 0 && is_new_[operand];
        is_new_[each.result] = is_new, seen_[number] = where.first;
        if (!is_new) continue;
      }
      if ((each.op == Op::kLoad || each.op == Op::kStore) && !each.is_steady) note_stream(each, where);
      execute(each, where, totals_[number], number + 1 < program_.instructions.size() ? &each + 1 : nullptr);
      prefetch();
    }
  }

  // Memory would be idle while the other instructions run, so each of those fetches a share of the tile after next.
  void note_stream(const Instruction& each, const Places& where) {
    if (!where.is_dense() || each.detail >= kMostStreams) return;
    const Buffer& buffer = plan_.bound.buffers[each.detail];
    const int64_t width = size_of(buffer.type), bytes = where.rows * where.columns * width;
    const uintptr_t end = reinterpret_cast<uintptr_t>(buffer.data) + where.first * width + bytes;
    streams_[each.detail] = {end + bytes, end + 2 * bytes, ceil_div(bytes, plan_.working_instructions)};
    stream_count_ = greater(stream_count_, each.detail + 1);
  }

  void prefetch() {
    for (int number = 0; number < stream_count_; ++number) {
      Stream& stream = streams_[number];
      for (const uintptr_t end = lesser(stream.next + stream.share, stream.end); stream.next < end; stream.next += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(stream.next), 0, 2);
      }
    }
  }

  // The buffer itself, if the next instruction would only copy the result there.
  void* place_for(const Instruction& each, const Instruction* next, const Places& where) {
    if (next && next->op == Op::kStore && next->operands[0] == each.result && !each.is_steady &&
        each.op >= Op::kRoundTo) {
      const Buffer& buffer = plan_.bound.buffers[next->detail];
      const Places to = places(next->index, where.rows, where.columns, 0);
      const bool fits = buffer.type == ElementType::kFloat32 && to.is_dense();
      if (fits) return static_cast<float*>(buffer.data) + to.first;
    }
    return space(each.result);
  }

  void execute(const Instruction& each, const Places& where, void* totals, const Instruction* next) {
    const std::vector<Buffer>& buffers = plan_.bound.buffers;
    if (each.op == Op::kStore) return store(each, registers_[each.operands[0]], where, buffers[each.detail]);
    if (each.folds()) {
      int64_t* own = static_cast<int64_t*>(totals) + part_ * buffers[each.detail].count;
      return fold(each, registers_[each.operands[0]], where, own, space(program_.registers));
    }
    void* result = place_for(each, next, where);
    if (each.op == Op::kLoad) return void(registers_[each.result] = load(each, buffers[each.detail], where, result));
    each.op <= Op::kInside ? fill(each, where, result) : compute(each, registers_, result, where.rows * where.columns);
    registers_[each.result] = result;
  }

  struct Stream {
    uintptr_t next, end;
    int64_t share;
  };
  static constexpr int kMostStreams = 16;

  Stream streams_[kMostStreams] = {};
  int stream_count_ = 0;
  const Plan& plan_;
  const Program& program_;
  size_t cut_;
  cpu::Span turns_;
  void* const* totals_;
  int64_t part_;
  int64_t *free_, *spaces_, *derived_, *starts_, *at_, *is_new_, *seen_;
  const void** registers_;
  int rows_ = 0, columns_ = 0;
};

}  // namespace ort_ops::region
