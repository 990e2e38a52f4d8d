#include "ops/sequence_pool/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/loops.h"
#include "primitives/cpu/scalar_rows.h"
#include "primitives/cpu/segment_reduce.h"

namespace ort_ops {
namespace cpu::ragged {
namespace {

// The compiler would turn a conditional into a branch.
template <class A>
const A* pick(bool first, const A* one, const A* other) {
  const A* both[] = {other, one};
  return both[first];
}

template <class A, class Result>
struct Pool {
  static constexpr bool kRewrites = false;
  using Summary = Result;

  BlockReader<A> x;
  BlockWriter<A> out;
  const int64_t* offsets;
  SequencePooling pooling;

  void whole(const Group& group) const {
    alignas(64) A buffer[kBlockSize<A>], results[kBlockSize<A>];
    const A* values = x(group.block, buffer);
    const int columns = group.block.columns;
    if (columns == 1 && pool_tiny(group, values, results)) return out(group.pooled(), results);
    group.for_each([&](int index, int start, int rows) {
      A* row = results + index * columns;
      if (rows == 0) return std::fill(row, row + columns, pooling.pad_value);
      fold(values + start, rows, columns, row);
      divide(row, columns, rows);
    });
    out(group.pooled(), results);
  }

  // For scalar rows in tiny sequences, a loop over each would end at an unforeseen time. So each takes the same steps.
  bool pool_tiny(const Group& group, const A* values, A* results) const {
    constexpr int kSteps = 4;
    if (group.block.rows == 0 || group.block.rows > kSteps * group.count) return false;
    const A others[] = {Summary::none().value, pooling.pad_value};
    group.for_each([&](int index, int start, int rows) {
      const auto row = [&](int step) {
        return *pick(step < rows, values + start + step, others + (rows == 0 && step == 0));
      };
      Summary summary{row(0)};
      for (int step = 1; step < kSteps; ++step) summary = summary.with({row(step)});
      results[index] = summary.value;
      if (rows > kSteps) fold(values + start, rows, 1, results + index);
      divide(results + index, 1, greater(rows, 1));
    });
    return true;
  }

  void summarise(const Block& block, Summary* summaries) const {
    alignas(64) A buffer[kBlockSize<A>], row[kSlabWidth];
    fold(x(block, buffer), block.rows, block.columns, row);
    for (int column = 0; column < block.columns; ++column) summaries[column] = {row[column]};
  }

  void finish(const Block& block, int64_t sequence, const Summary* summaries) const {
    A row[kSlabWidth];
    for (int column = 0; column < block.columns; ++column) row[column] = summaries[column].value;
    divide(row, block.columns, offsets[sequence + 1] - offsets[sequence]);
    out({sequence, block.column, 1, block.columns}, row);
  }

  static void fold(const A* values, int rows, int columns, A* row) {
    fold_columns(values, rows, columns, Summary::none().value, row,
                 [](A earlier, A later) { return Summary{earlier}.with({later}).value; });
  }

  void divide(A* row, int columns, int64_t length) const {
    if (!pooling.divides()) return;
    const A divisor = pooling.divisor<A>(length);
    for (int column = 0; column < columns; ++column) row[column] /= divisor;
  }
};

template <class A>
struct MaxGradient {
  static constexpr bool kRewrites = true;
  using Summary = Leader<A, uint64_t>;

  BlockReader<A> d_out, x;
  BlockWriter<A> dx;

  void whole(const Group& group) const {
    alignas(64) A values[kBlockSize<A>], buffer[kBlockSize<A>], maxima[kSlabWidth], winners[kSlabWidth];
    const A *scores = x(group.block, values), *slopes = d_out(group.pooled(), buffer);
    const int columns = group.block.columns;
    group.for_each([&](int index, int start, int rows) {
      if (rows == 0) return;
      find_winners(scores + start, rows, columns, maxima, winners);
      std::fill_n(values + start, rows * columns, A(0));
      for (int column = 0; column < columns; ++column) {
        values[start + static_cast<int>(winners[column]) * columns + column] = slopes[index * columns + column];
      }
    });
    dx(group.block, values);
  }

  void summarise(const Block& block, Summary* summaries) const {
    alignas(64) A buffer[kBlockSize<A>], maxima[kSlabWidth], winners[kSlabWidth];
    find_winners(x(block, buffer), block.rows, block.columns, maxima, winners);
    for (int column = 0; column < block.columns; ++column) {
      summaries[column] = {maxima[column], block.row + static_cast<uint64_t>(winners[column])};
    }
  }

  void finish(const Block& block, int64_t sequence, const Summary* summaries) const {
    alignas(64) A values[kBlockSize<A>], buffer[kSlabWidth];
    const A* slopes = d_out({sequence, block.column, 1, block.columns}, buffer);
    std::fill_n(values, block.size(), A(0));
    for (int column = 0; column < block.columns; ++column) {
      const int64_t row = summaries[column].place - block.row;
      if (row >= 0 && row < block.rows) values[row * block.columns + column] = slopes[column];
    }
    dx(block, values);
  }

  // Row numbers are held as values, so that they share the maxima's vectors.
  static void find_winners(const A* __restrict scores, int rows, int columns, A* __restrict maxima,
                           A* __restrict winners) {
    if (columns == 1) {
      Pool<A, Maximum<A>>::fold(scores, rows, 1, maxima);
      *winners = std::find_if(scores, scores + rows, [&](A score) { return !beats(*maxima, score); }) - scores;
      return;
    }
    for (int column = 0; column < columns; ++column) maxima[column] = scores[column], winners[column] = 0;
    for (int row = 1; row < rows; ++row) {
      prefetch_after(scores += columns, columns);
      for (int column = 0; column < columns; ++column) {
        const A score = scores[column], maximum = maxima[column], winner = winners[column];
        const bool leads = beats(score, maximum);
        maxima[column] = leads ? score : maximum;
        winners[column] = greater(winner, leads ? A(row) : A(0));
      }
    }
  }
};

// Calls `visit(place, begin, end)` for each sequence, with the place of its row in the pooled tensor.
template <class Visit>
void for_sequences(Cpu& call, const Segments& segments, Visit visit) {
  call.parallel_for(segments.count, segments.width, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) visit(i * segments.width, segments.offsets[i], segments.offsets[i + 1]);
  });
}

template <class T>
void copy_row(const T* from, int64_t width, T* to) {
  width == 1 ? void(*to = *from) : void(std::copy_n(from, width, to));
}

template <class T>
void spread_scalars(Cpu& call, const Segments& segments, SequencePooling pooling, const T* d_out, T* dx) {
  const int64_t* offsets = segments.offsets;
  if (pooling.takes_one_row()) {
    return write_scalar_rows(call, segments, dx, [=](int64_t i, Stretch<T> stretch) {
      stretch.fill(T{});
      stretch.set(pooling.row_taken(offsets[i], offsets[i + 1]), d_out[i]);
    });
  }
  write_scalar_rows(call, segments, dx, [=](int64_t i, Stretch<T> stretch) {
    stretch.fill(narrow<T>(widen(d_out[i]) / pooling.divisor<Wide<T>>(offsets[i + 1] - offsets[i])));
  });
}

}  // namespace
}  // namespace cpu::ragged

template <class T>
void pool(Cpu& call, const Segments& segments, SequencePooling pooling, const T* x, T* out) {
  using namespace cpu::ragged;
  using A = Wide<T>;
  const int64_t width = segments.width;
  const auto reader = reader_of(x, width);
  const auto writer = writer_of(out, segments.count, width);
  if (pooling.takes_one_row()) {
    for_sequences(call, segments, [&](int64_t place, int64_t begin, int64_t end) {
      if (begin == end) return std::fill(out + place, out + place + width, narrow<T>(pooling.pad_value));
      copy_row(x + pooling.row_taken(begin, end) * width, width, out + place);
    });
  } else if (pooling.mode == SequenceMode::kMax) {
    reduce_segments<A>(call, segments, Pool<A, Maximum<A>>{reader, writer, segments.offsets, pooling});
  } else if (pooling.is_plain_sum() && width > 1) {
    sum_segments(call, segments, x, out);
  } else {
    reduce_segments<A>(call, segments, Pool<A, PartialSum<A>>{reader, writer, segments.offsets, pooling});
  }
}

template <class T>
void spread_pooled(Cpu& call, const Segments& segments, SequencePooling pooling, const T* d_out, T* dx) {
  using namespace cpu::ragged;
  const int64_t width = segments.width;
  if (!pooling.takes_one_row() && !pooling.divides()) return expand_segments(call, segments, d_out, dx);
  if (width == 1) return spread_scalars(call, segments, pooling, d_out, dx);
  if (pooling.takes_one_row()) {
    call.fill_zeros(dx, segments.rows * width);
    return for_sequences(call, segments, [&](int64_t place, int64_t begin, int64_t end) {
      if (begin < end) copy_row(d_out + place, width, dx + pooling.row_taken(begin, end) * width);
    });
  }
  T* divided = call.scratch<T>(segments.count * width);
  for_sequences(call, segments, [&](int64_t place, int64_t begin, int64_t end) {
    const Wide<T> divisor = pooling.divisor<Wide<T>>(end - begin);
    for (int64_t i = place; i < place + width; ++i) divided[i] = narrow<T>(widen(d_out[i]) / divisor);
  });
  expand_segments(call, segments, divided, dx);
}

template <class T>
void spread_to_maxima(Cpu& call, const Segments& segments, const T* d_out, const T* x, T* dx) {
  using namespace cpu::ragged;
  const int64_t width = segments.width;
  const MaxGradient<Wide<T>> op{reader_of(d_out, width), reader_of(x, width), writer_of(dx, segments.rows, width)};
  reduce_segments<Wide<T>>(call, segments, op);
}

#define INSTANTIATE(T)                                                      \
  template void pool(Cpu&, const Segments&, SequencePooling, const T*, T*); \
  template void spread_pooled(Cpu&, const Segments&, SequencePooling, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

static const Registration<Cpu, SequencePool, SequencePoolGrad, SequenceMaxGrad> registration;

}  // namespace ort_ops
