// Each device defines `evaluate(call, pass)` for both passes.
#pragma once

#include <cinttypes>

#include "ops/cross_entropy/math.h"
#include "plugin/call.h"

namespace ort_ops {

class CrossEntropyBase {
 public:
  explicit CrossEntropyBase(const Attributes& attributes)
      : ignore_index_(attributes.integer("ignore_index", -100)), classes_(attributes.integer("classes", 0)) {}

 protected:
  // ClassWeights, RowWeights and Smoothing are the inputs from `first_optional` on.
  template <class A>
  Targets<A> targets(const Call& call, const Tensor& x, size_t first_optional) const {
    const Tensor labels = call.input(1), class_weights = call.input(first_optional),
                 row_weights = call.input(first_optional + 1), smoothing = call.input(first_optional + 2);
    const RowShape shape = rows_of(x);
    const int64_t classes = classes_ ? classes_ : shape.width;
    if (classes < 1 || classes > shape.width) {
      fail("There are %" PRId64 " classes, but there must be from 1 to X's width, %" PRId64 ".", classes, shape.width);
    }
    labels.require_shape(without_last_axis(x), "a column");
    class_weights.require_shape({classes}, "a row");
    row_weights.require_shape(labels.shape, "a column");
    smoothing.require_rank(0);
    return {shape,
            classes,
            ignore_index_,
            labels.data<int64_t>(),
            class_weights.data<A>(),
            row_weights.data<A>(),
            smoothing.data<double>()};
  }

  static Shape log_sum_shape(const Tensor& x) {
    Shape shape = x.shape;
    shape.back() = 2;
    return shape;
  }

 private:
  int64_t ignore_index_, classes_;
};

struct CrossEntropy : CrossEntropyBase {
  using CrossEntropyBase::CrossEntropyBase;

  static Signature signature() {
    return {kInternalDomain,
            "CrossEntropy",
            {{"X"},
             {"Labels", kInt64},
             {"ClassWeights", kWide | kOptional},
             {"RowWeights", kWide | kOptional},
             {"Smoothing", kFloat64 | kOptional}},
            {{"Mean", kFloat64}, {"Count", kFloat64}, {"LogSumExp", kWide | kOptional}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0);
    evaluate(call, CrossEntropyPass<T>{x.data<T>(), targets<A>(call, x, 2), call.template output<double>(0, {}),
                                       call.template output<double>(1, {}),
                                       call.template output<LogSumExp<A>>(2, log_sum_shape(x))});
  }
};

struct CrossEntropyGrad : CrossEntropyBase {
  using CrossEntropyBase::CrossEntropyBase;

  static Signature signature() {
    return {kInternalDomain,
            "CrossEntropyGrad",
            {{"X"},
             {"Labels", kInt64},
             {"dMean", kFloat64},
             {"Count", kFloat64},
             {"LogSumExp", kWide},
             {"ClassWeights", kWide | kOptional},
             {"RowWeights", kWide | kOptional},
             {"Smoothing", kFloat64 | kOptional}},
            {{"dX"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0), d_mean = call.input(2), count = call.input(3), log_sums = call.input(4);
    const Targets<A> described = targets<A>(call, x, 5);
    d_mean.require_rank(0);
    count.require_rank(0);
    log_sums.require_shape(log_sum_shape(x), "a column pair");
    T* d_x = call.template output<T>(0, x.shape);
    if (x.size() == 0) return;
    evaluate(call, CrossEntropyGradPass<T>{x.data<T>(), described, d_mean.data<double>(), count.data<double>(),
                                           log_sums.data<LogSumExp<A>>(), d_x});
  }
};

}  // namespace ort_ops
