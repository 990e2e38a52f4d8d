// Reading a row and writing a sum each count as a step, and tasks take equal numbers of steps. That balances one giant
// sequence as well as a million empty ones. A sequence that spans tasks is finished from their partial sums.
#include <algorithm>

#include "primitives/cpu/add.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {
namespace cpu {
namespace {

constexpr int kTileWidth = 4 * kChunkSize;
constexpr int kNarrowWidth = 32;  // below it, rows are read many at a time
constexpr int kBlockRows = 64;    // summed in Wide<T> before they go into a double
constexpr int64_t kFewestSteps = 128;

struct Position {
  int64_t sequence, row;
};

Position position_after(const Segments& segments, int64_t steps) {
  steps = lesser(steps, segments.rows + segments.count);
  int64_t low = 0, high = segments.count;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (segments.offsets[middle] + middle <= steps) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return {low, steps - low};
}

// Some of the columns of the rows to sum.
template <class T>
struct Columns {
  using A = Wide<T>;

  const T* data;
  int64_t width;
  int count;

  int block_rows() const { return width < kNarrowWidth ? kChunkSize / count : kBlockRows; }

  // `sums` has room for kTileWidth values.
  void add_block(int64_t begin, int rows, A* sums) const {
    Chunk<A> chunk;
    if (width < kNarrowWidth && rows > 0) {
      const A* values = read(Dense<T>{data}, begin * width, rows * count, chunk);
      if (width == 1) {
        sums[0] = add_up(values, rows);
      } else {
        std::copy_n(values, rows * count, sums);
        add_up_columns(sums, rows, count);
      }
      return;
    }
    std::fill_n(sums, count, A(0));
    for (int64_t row = begin; row < begin + rows; ++row) {
      for (int i = 0; i < count; i += kChunkSize) {
        const int size = lesser(kChunkSize, count - i);
        add_into(sums + i, read(Dense<T>{data}, row * width + i, size, chunk), size);
      }
    }
  }

  void add_rows(int64_t begin, int64_t end, int block, A* sums) const {
    if (end - begin <= block) return add_block(begin, end - begin, sums);
    double exact[kTileWidth];
    std::fill_n(exact, count, 0.0);
    for (int64_t row = begin; row < end; row += block) {
      add_block(row, lesser(block, end - row), sums);
      for (int i = 0; i < count; ++i) exact[i] += sums[i];
    }
    std::copy_n(exact, count, sums);
  }
};

template <class T>
class SegmentSum {
  using A = Wide<T>;

 public:
  SegmentSum(Cpu& call, const Segments& segments, const T* rows, T* out)
      : segments_(segments),
        rows_(rows),
        out_(out),
        tile_width_(lesser(segments.width, kTileWidth)),
        tiles_(ceil_div(segments.width, kTileWidth)),
        steps_(greater(kFewestSteps, Cpu::kTaskSize / tile_width_)),
        spans_(ceil_div(segments.rows + segments.count, steps_)),
        heads_(call.scratch<A>((spans_ - 1) * segments.width)),
        tails_(call.scratch<A>((spans_ - 1) * segments.width)) {}

  void run(Cpu& call) const {
    call.parallel_for(spans_ * tiles_, steps_ * tile_width_, [&](int64_t first, int64_t last) {
      for (int64_t unit = first; unit < last; ++unit) vectorized([&] { sum_span(unit / tiles_, unit % tiles_); });
    });
    call.parallel_for((spans_ - 1) * tiles_, 4 * tile_width_, [&](int64_t first, int64_t last) {
      for (int64_t unit = first; unit < last; ++unit) finish_first_sequence(1 + unit / tiles_, unit % tiles_);
    });
  }

 private:
  // The part of a sequence just before the boundary between spans b and b + 1 is tails_[b]. If it ends in the later
  // span, the rest is heads_[b].
  void sum_span(int64_t span, int64_t tile) const {
    const int64_t width = segments_.width, column = tile * kTileWidth;
    const Columns<T> columns{rows_ + column, width, static_cast<int>(lesser(kTileWidth, width - column))};
    const Position from = position_after(segments_, span * steps_), to = position_after(segments_, (span + 1) * steps_);
    const int block = columns.block_rows();
    alignas(64) A sums[kTileWidth];
    int64_t row = from.row;
    for (int64_t sequence = from.sequence; sequence <= to.sequence; ++sequence) {
      const int64_t end = sequence < to.sequence ? segments_.offsets[sequence + 1] : to.row;
      columns.add_rows(row, end, block, sums);
      row = end;
      if (sequence == to.sequence) {
        if (span + 1 < spans_) std::copy_n(sums, columns.count, tails_ + span * width + column);
      } else if (sequence == from.sequence && span > 0) {
        std::copy_n(sums, columns.count, heads_ + (span - 1) * width + column);
      } else {
        write(sums, columns.count, out_ + sequence * width + column, false);
      }
    }
  }

  void finish_first_sequence(int64_t span, int64_t tile) const {
    const int64_t sequence = position_after(segments_, span * steps_).sequence;
    if (segments_.offsets[sequence + 1] + sequence >= (span + 1) * steps_) return;  // it ends in a later span
    const int64_t width = segments_.width, column = tile * kTileWidth;
    const int count = lesser(kTileWidth, width - column);
    double exact[kTileWidth];
    std::copy_n(heads_ + (span - 1) * width + column, count, exact);
    for (int64_t earlier = (segments_.offsets[sequence] + sequence) / steps_; earlier < span; ++earlier) {
      for (int i = 0; i < count; ++i) exact[i] += tails_[earlier * width + column + i];
    }
    A sums[kTileWidth];
    std::copy_n(exact, count, sums);
    write(sums, count, out_ + sequence * width + column, false);
  }

  Segments segments_;
  const T* rows_;
  T* out_;
  int64_t tile_width_, tiles_, steps_, spans_;
  A *heads_, *tails_;
};

}  // namespace
}  // namespace cpu

template <class T>
void sum_segments(Cpu& call, const Segments& segments, const T* rows, T* out) {
  cpu::SegmentSum<T>(call, segments, rows, out).run(call);
}

#define INSTANTIATE(T) template void sum_segments(Cpu&, const Segments&, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
