#include "ops/row_norm/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/rows.h"
#include "primitives/cpu/sum.h"

namespace ort_ops {
namespace cpu {
namespace {

template <class A>
A centre_of(const Standardiser<A>& norm, Source<A>& x, int64_t start) {
  double total = 0;
  for_each_chunk(norm.centred ? norm.shape.width : 0, [&](int64_t column, int count) {
    total += sum_of<A>(count, [values = x(start + column, count)](int i) { return values[i]; });
  });
  return norm.centre(total);
}

template <class A>
struct Forward {
  const Standardiser<A>& norm;
  const A *scale, *bias;
  Source<A> x, residual, summed;
  Sink<A> sum, y;

  void operator()(int64_t start) {
    const int64_t width = norm.shape.width;
    for_each_chunk(sum ? width : 0, [&](int64_t column, int count) {
      const A* own = x(start + column, count);
      if (!residual) return sum(start + column, count, [=](int i) { return own[i]; });
      const A* other = residual(start + column, count);
      sum(start + column, count, [=](int i) { return own[i] + other[i]; });
    });
    const A centre = centre_of(norm, summed, start);
    double squares = 0;
    for_each_chunk(width, [&](int64_t column, int count) {
      const A* values = summed(start + column, count);
      squares += sum_of<A>(count, [=](int i) { return (values[i] - centre) * (values[i] - centre); });
    });
    const A inverse = norm.inverse_deviation(squares);
    for_each_chunk(width, [&](int64_t column, int count) {
      const A *values = summed(start + column, count), *gains = scale + column;
      const auto scaled = [=](int i) { return (values[i] - centre) * inverse * gains[i]; };
      if (!bias) return y(start + column, count, scaled);
      y(start + column, count, [=, shifts = bias + column](int i) { return scaled(i) + shifts[i]; });
    });
  }
};

template <class A>
struct Backward {
  const Standardiser<A>& norm;
  const A* scale;
  Source<A> d_y, x, d_sum;
  Sink<A> d_x;
  A *d_scale, *d_bias;  // this task's running sums

  void operator()(int64_t start) {
    const A centre = centre_of(norm, x, start);
    double scaled = 0, squares = 0, products = 0;
    for_each_chunk(norm.shape.width, [&](int64_t column, int count) {
      const A *values = x(start + column, count), *slopes = d_y(start + column, count), *gains = scale + column;
      const auto sums = sums_of<A, 3>(count, [=](int i) {
        const A deviation = values[i] - centre, weighted = slopes[i] * gains[i];
        return Results<A, 3>{weighted, deviation * deviation, weighted * deviation};
      });
      scaled += sums.values[0], squares += sums.values[1], products += sums.values[2];
    });
    const NormSlope<A> slope(norm, scaled, squares, products);
    for_each_chunk(norm.shape.width, [&](int64_t column, int count) {
      const A *values = x(start + column, count), *slopes = d_y(start + column, count), *gains = scale + column;
      if (A* sums = d_scale ? d_scale + column : nullptr) {
        tabulate(sums, count, [=](int i) { return sums[i] + slopes[i] * ((values[i] - centre) * slope.inverse); });
      }
      if (A* sums = d_bias ? d_bias + column : nullptr)
        tabulate(sums, count, [=](int i) { return sums[i] + slopes[i]; });
      if (!d_x) return;
      const auto own = [=](int i) { return slope(values[i] - centre, slopes[i] * gains[i]); };
      if (!d_sum) return d_x(start + column, count, own);
      d_x(start + column, count, [=, other = d_sum(start + column, count)](int i) { return own(i) + other[i]; });
    });
  }
};

}  // namespace
}  // namespace cpu

template <class T>
void evaluate(Cpu& call, const RowNormPass<T>& pass) {
  const auto [rows, width] = pass.norm.shape;
  T* sum = pass.residual && !pass.sum ? pass.y : pass.sum;  // a row of Y can hold its sum until it is normalised
  call.parallel_for(rows, width * cpu::kRowCost, [&, width = width](int64_t first, int64_t last) {
    cpu::Forward<Wide<T>> forward{pass.norm,     pass.scale,         pass.bias, pass.x,
                                  pass.residual, sum ? sum : pass.x, sum,       pass.y};
    for (int64_t row = first; row < last; ++row) forward(row * width);
  });
}

template <class T>
void evaluate(Cpu& call, const RowNormGradPass<T>& pass) {
  using A = Wide<T>;
  // Fewer rows in a part would take much memory, and more would let its sums drift.
  constexpr int64_t kFewestRows = 16, kMostRows = 128;
  const int64_t rows = pass.norm.shape.rows, width = pass.norm.shape.width;
  const int64_t part_rows = lesser(greater(Cpu::kTaskSize / cpu::kRowCost / width, kFewestRows), kMostRows);
  const Layout parts{1, ceil_div(rows, part_rows), width, 1};
  A* scale_parts = call.scratch<A>(pass.d_scale ? parts.large_size() : 0);
  A* bias_parts = call.scratch<A>(pass.d_bias ? parts.large_size() : 0);
  call.parallel_for(parts.pre, part_rows * width * cpu::kRowCost, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) {
      const auto cleared = [&](A* all) {
        return all ? static_cast<A*>(memset(all + part * width, 0, width * sizeof(A))) : all;
      };
      cpu::Backward<A> backward{pass.norm, pass.scale,           pass.d_y,           pass.x, pass.d_sum,
                                pass.d_x,  cleared(scale_parts), cleared(bias_parts)};
      for (int64_t row = part * part_rows; row < lesser((part + 1) * part_rows, rows); ++row) backward(row * width);
    }
  });
  if (pass.d_scale) add_parts(call, parts, scale_parts, Sums<A>{pass.d_scale});
  if (pass.d_bias) add_parts(call, parts, bias_parts, Sums<A>{pass.d_bias});
}

static const Registration<Cpu, RowNorm, RowNormGrad> registration;

}  // namespace ort_ops
