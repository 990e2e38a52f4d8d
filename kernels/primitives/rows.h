// A tensor seen as rows along its last axis.
#pragma once

#include "plugin/tensor.h"

namespace ort_ops {

struct RowShape {
  int64_t rows, width;
};

inline Shape without_last_axis(const Tensor& tensor) {
  tensor.require_rank_at_least(1);
  return Shape(tensor.shape.begin(), tensor.shape.end() - 1);
}

inline RowShape rows_of(const Tensor& tensor) {
  return {element_count(without_last_axis(tensor)), tensor.shape.back()};
}

}  // namespace ort_ops
