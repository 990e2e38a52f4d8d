// Tensors as kernels see them, and the errors that their checks raise.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "plugin/types.h"

namespace ort_ops {

using Shape = std::vector<int64_t>;

// A mistake in the model or its inputs. The registry puts the node's name before the message.
struct InvalidArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

std::string describe(const Shape& shape);
std::string describe(ElementType type);

// The product of the dimensions from `first` on. Fails if it overflows.
int64_t element_count(const Shape& shape, size_t first = 0);

struct Tensor {
  const char* name = "";
  ElementType type = ElementType::kAny;
  Shape shape;
  const void* address = nullptr;

  // False for an omitted input.
  explicit operator bool() const { return type != ElementType::kAny; }

  template <class T>
  const T* data() const {
    return static_cast<const T*>(address);
  }
  int64_t size() const { return element_count(shape); }
  int64_t rows() const { return shape[0]; }
  int64_t row_size() const { return element_count(shape, 1); }
  Shape shape_with_rows(int64_t rows) const;

  // These accept an omitted input.
  void require_rank(size_t rank) const;
  void require_rank_at_least(size_t rank, const char* advice = "") const;
  void require_shape(const Shape& expected, const char* owner) const;
  void require_shape_of(const Tensor& other) const { require_shape(other.shape, other.name); }
};

}  // namespace ort_ops
