// The loop for operators that summarise each sequence, and perhaps then rewrite its rows. Sequences that fit into a
// block are read once, many at a time. A longer one is cut into parts, for any thread to take. An operator has
//
//   Summary, with `with(later)`, and kRewrites: whether it finishes every part, rather than only the first
//   whole(group)                        does everything for some short sequences
//   summarise(block, summaries)         for a part, with a summary for each column
//   finish(block, sequence, summaries)  gets those of the whole sequence
#pragma once

#include "primitives/cpu/device.h"
#include "primitives/cpu/isa.h"
#include "primitives/cpu/segment_blocks.h"
#include "primitives/segments.h"

namespace ort_ops::cpu::ragged {

// Consecutive sequences, in one slab of columns.
struct Group {
  Block block;
  const int64_t* offsets;
  int64_t first;
  int count;

  // The same columns, in a tensor with a row for each sequence.
  Block pooled() const { return {first, block.column, count, block.columns}; }

  // Calls `visit(index, place, rows)` for each sequence, with its number in the group and where it starts in the block.
  template <class Visit>
  void for_each(Visit visit) const {
    for (int index = 0; index < count; ++index) {
      const int64_t begin = offsets[first + index];
      visit(index, static_cast<int>(begin - block.row) * block.columns,
            static_cast<int>(offsets[first + index + 1] - begin));
    }
  }
};

// Both a group's rows and its sequences are at most `block_rows`.
struct SegmentWork {
  struct Part {
    int64_t sequence, row;
    int rows;
  };

  SegmentWork(const Segments& segments, int block_size);

  Block block(int64_t row, int rows, int64_t slab) const {
    return {row, slab * kSlabWidth, rows, static_cast<int>(lesser(kSlabWidth, width - slab * kSlabWidth))};
  }

  int64_t width, slabs;
  int block_rows;
  std::vector<std::pair<int64_t, int>> groups;  // the first sequence, and how many
  std::vector<Part> parts;
};

template <class A, class Operator>
void reduce_segments(Cpu& call, const Segments& segments, const Operator& op) {
  using Summary = typename Operator::Summary;
  const SegmentWork work(segments, kBlockSize<A>);
  const int64_t* offsets = segments.offsets;
  const int64_t slabs = work.slabs, parts = work.parts.size();
  const auto share_out = [&](int64_t count, const auto& body) {
    call.parallel_for(count * slabs, kBlockSize<A>, [&](int64_t begin, int64_t end) {
      for (int64_t unit = begin; unit < end; ++unit) vectorized([&] { body(unit / slabs, unit % slabs); });
    });
  };
  share_out(work.groups.size(), [&](int64_t index, int64_t slab) {
    const auto [first, count] = work.groups[index];
    op.whole(Group{work.block(offsets[first], offsets[first + count] - offsets[first], slab), offsets, first, count});
  });
  if (parts == 0) return;

  Summary* summaries = call.scratch<Summary>(parts * work.width);
  const auto summaries_of = [&](int64_t index, int64_t slab) {
    return summaries + index * work.width + slab * kSlabWidth;
  };
  const auto rank_of = [&](int64_t index) {
    return (work.parts[index].row - offsets[work.parts[index].sequence]) / work.block_rows;
  };
  share_out(parts, [&](int64_t index, int64_t slab) {
    op.summarise(work.block(work.parts[index].row, work.parts[index].rows, slab), summaries_of(index, slab));
  });
  // In pairs, then pairs of pairs, into each sequence's first part.
  for (int64_t first = 0, count; first < parts; first += count) {
    const int64_t sequence = work.parts[first].sequence;
    count = ceil_div(offsets[sequence + 1] - offsets[sequence], work.block_rows);
    for (int64_t distance = 1; distance < count; distance *= 2) {
      for (int64_t index = first; index + distance < first + count; index += 2 * distance) {
        Summary *into = summaries_of(index, 0), *later = summaries_of(index + distance, 0);
        for (int64_t column = 0; column < work.width; ++column) into[column] = into[column].with(later[column]);
      }
    }
  }
  share_out(parts, [&](int64_t index, int64_t slab) {
    const SegmentWork::Part& part = work.parts[index];
    if (Operator::kRewrites || rank_of(index) == 0) {
      op.finish(work.block(part.row, part.rows, slab), part.sequence, summaries_of(index - rank_of(index), slab));
    }
  });
}

}  // namespace ort_ops::cpu::ragged
