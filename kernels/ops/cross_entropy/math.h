#pragma once

#include "primitives/exponential.h"
#include "primitives/rows.h"

namespace ort_ops {

// A row's loss is on_label * surprise[label] + on_each * (the sum of class weight * surprise), where a class's surprise
// is minus the logarithm of its probability.
template <class A>
struct RowTarget {
  bool counts = false;  // false for an ignored row
  int64_t label = 0;    // always a valid column
  A on_label = 0, on_each = 0;
  A share = 0;  // of the mean's divisor

  // `excess` is the sum of class weight * (the label's logit - logit), and `all_weights` that of the class weights.
  ORT_OPS_HOST_DEVICE A loss(A surprise, A excess, A all_weights) const {
    return on_label * surprise + (on_each == 0 ? 0 : on_each * (excess + all_weights * surprise));
  }
};

template <class A>
struct Targets {
  RowShape shape;
  int64_t classes, ignore_index;
  const int64_t* labels;
  const A *class_weights, *row_weights;
  const double* smoothing;

  ORT_OPS_HOST_DEVICE A class_weight(int64_t column) const { return class_weights ? class_weights[column] : 1; }

  ORT_OPS_HOST_DEVICE RowTarget<A> of_row(int64_t row) const {
    const int64_t label = labels[row];
    if (label == ignore_index) return {};
    if (label < 0 || label >= classes) return {true, 0, not_a_number<A>(), 0, 0};
    const A weight = row_weights ? row_weights[row] : 1, share = weight * class_weight(label);
    if (!smoothing) return {true, label, share, 0, share};
    const A spread = *smoothing;
    return {true, label, share * (1 - spread), weight * spread / classes, share};
  }
};

ORT_OPS_HOST_DEVICE double divisor_of(double count) { return count > 0 ? count : 1; }

// The gradient of a row's logits.
template <class A>
struct RowSlope {
  LogSumExp<A> log_sum;
  A on_probability, on_label, on_each;

  ORT_OPS_HOST_DEVICE RowSlope(const RowTarget<A>& target, LogSumExp<A> log_sum, A all_weights, A factor)
      : log_sum(log_sum),
        on_probability((target.on_label + target.on_each * all_weights) * factor),
        on_label(target.on_label * factor),
        on_each(target.on_each * factor) {}

  ORT_OPS_HOST_DEVICE A operator()(A x, A class_weight, bool is_label) const {
    return log_sum.probability(x) * on_probability - on_each * class_weight - (is_label ? on_label : 0);
  }
};

template <class T>
struct CrossEntropyPass {
  const T* x;
  Targets<Wide<T>> targets;
  double *mean, *count;
  LogSumExp<Wide<T>>* log_sums;  // may be null
};

template <class T>
struct CrossEntropyGradPass {
  const T* x;
  Targets<Wide<T>> targets;
  const double *d_mean, *count;
  const LogSumExp<Wide<T>>* log_sums;
  T* d_x;
};

}  // namespace ort_ops
