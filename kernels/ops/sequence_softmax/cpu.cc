#include "ops/sequence_softmax/math.h"
#include "ops/sequence_softmax/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/segment_reduce.h"

namespace ort_ops {
namespace cpu::ragged {
namespace {

template <class A>
struct Softmax {
  static constexpr bool kRewrites = true;
  using Summary = PowerSum<A>;

  BlockReader<A> x;
  BlockWriter<A> out;

  // The exponentials are taken for all sequences at once, which vectorises at any length and width.
  void whole(const Group& group) const {
    alignas(64) A values[kBlockSize<A>], row[kSlabWidth];
    const A* scores = x(group.block, values);
    const int columns = group.block.columns;
    group.for_each([&](int, int start, int rows) { shift(scores + start, rows, columns, row, values + start); });
    exponentiate(values, group.block.size());
    group.for_each([&](int, int start, int rows) {
      if (rows == 0) return;
      sum_columns(values + start, rows, columns, row);
      for (int column = 0; column < columns; ++column) row[column] = 1 / row[column];
      for_elements(rows, columns, [&](int place, int column) { values[start + place] *= row[column]; });
    });
    out(group.block, values);
  }

  void summarise(const Block& block, Summary* summaries) const {
    alignas(64) A values[kBlockSize<A>], maxima[kSlabWidth], sums[kSlabWidth];
    shift(x(block, values), block.rows, block.columns, maxima, values);
    exponentiate(values, block.size());
    sum_columns(values, block.rows, block.columns, sums);
    for (int column = 0; column < block.columns; ++column) summaries[column] = {maxima[column], sums[column]};
  }

  void finish(const Block& block, int64_t, const Summary* summaries) const {
    alignas(64) A values[kBlockSize<A>], maxima[kSlabWidth], scales[kSlabWidth];
    const A* scores = x(block, values);
    for (int column = 0; column < block.columns; ++column) {
      maxima[column] = summaries[column].maximum, scales[column] = 1 / summaries[column].sum;
    }
    for_elements(block.rows, block.columns, [&](int place, int column) {
      values[place] = exp_nonpositive(scores[place] - maxima[column]) * scales[column];
    });
    out(block, values);
  }

  static void shift(const A* scores, int rows, int columns, A* maxima, A* shifted) {
    if (rows == 0) return;
    fold_columns(scores, rows, columns, kLowest<A>, maxima, [](A most, A score) { return greater(most, score); });
    for (int column = 0; column < columns; ++column) maxima[column] = greater(kLowest<A>, maxima[column]);
    for_elements(rows, columns, [&](int place, int column) { shifted[place] = scores[place] - maxima[column]; });
  }

  static void exponentiate(A* values, int count) {
    for (int i = 0; i < count; ++i) values[i] = exp_nonpositive(values[i]);
  }
};

template <class A>
struct SoftmaxGradient {
  static constexpr bool kRewrites = true;
  using Summary = PartialSum<A>;

  BlockReader<A> d_out, out;
  BlockWriter<A> dx;

  struct Operands {
    alignas(64) A buffers[2][kBlockSize<A>], results[kBlockSize<A>];
    const A *slopes, *shares;

    Operands(const SoftmaxGradient& op, const Block& block)
        : slopes(op.d_out(block, buffers[0])), shares(op.out(block, buffers[1])) {}

    void multiply(int count) {
#pragma GCC ivdep
      for (int i = 0; i < count; ++i) results[i] = slopes[i] * shares[i];
    }

    void centre(int start, int rows, int columns, const A* means) {
      for_elements(rows, columns, [&](int place, int column) {
        results[start + place] = shares[start + place] * (slopes[start + place] - means[column]);
      });
    }
  };

  void whole(const Group& group) const {
    Operands operands(*this, group.block);
    operands.multiply(group.block.size());
    A means[kSlabWidth];
    group.for_each([&](int, int start, int rows) {
      sum_columns(operands.results + start, rows, group.block.columns, means);
      operands.centre(start, rows, group.block.columns, means);
    });
    dx(group.block, operands.results);
  }

  void summarise(const Block& block, Summary* summaries) const {
    Operands operands(*this, block);
    operands.multiply(block.size());
    A sums[kSlabWidth];
    sum_columns(operands.results, block.rows, block.columns, sums);
    for (int column = 0; column < block.columns; ++column) summaries[column] = {sums[column]};
  }

  void finish(const Block& block, int64_t, const Summary* summaries) const {
    Operands operands(*this, block);
    A means[kSlabWidth];
    for (int column = 0; column < block.columns; ++column) means[column] = summaries[column].value;
    operands.centre(0, block.rows, block.columns, means);
    dx(block, operands.results);
  }
};

}  // namespace
}  // namespace cpu::ragged

template <class T>
void segment_softmax(Cpu& call, const Segments& segments, const T* x, T* out) {
  using namespace cpu::ragged;
  const Softmax<Wide<T>> op{reader_of(x, segments.width), writer_of(out, segments.rows, segments.width)};
  reduce_segments<Wide<T>>(call, segments, op);
}

template <class T>
void segment_softmax_gradient(Cpu& call, const Segments& segments, const T* d_out, const T* out, T* dx) {
  using namespace cpu::ragged;
  const int64_t width = segments.width;
  const SoftmaxGradient<Wide<T>> op{reader_of(d_out, width), reader_of(out, width),
                                    writer_of(dx, segments.rows, width)};
  reduce_segments<Wide<T>>(call, segments, op);
}

static const Registration<Cpu, SequenceSoftmax, SequenceSoftmaxGrad> registration;

}  // namespace ort_ops
