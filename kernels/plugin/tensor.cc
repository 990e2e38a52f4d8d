#include "plugin/tensor.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <iterator>

namespace ort_ops {

void fail(const char* format, ...) {
  char message[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  throw InvalidArgument(message);
}

std::string describe(const Shape& shape) {
  std::string text;
  for (int64_t dimension : shape) text += (text.empty() ? "" : ", ") + std::to_string(dimension);
  return "[" + text + "]";
}

std::string describe(ElementType type) {
  static const char* const names[] = {"undefined", "float32", "uint8",     "int8",       "uint16",  "int16",
                                      "int32",     "int64",   "string",    "bool",       "float16", "float64",
                                      "uint32",    "uint64",  "complex64", "complex128", "bfloat16"};
  const auto number = static_cast<size_t>(type);
  return number < std::size(names) ? names[number] : "number " + std::to_string(number);
}

int64_t element_count(const Shape& shape, size_t first) {
  if (std::find(shape.begin() + first, shape.end(), 0) != shape.end()) return 0;
  // Leaves room to count bytes and to round up.
  constexpr int64_t kLimit = int64_t{1} << 58;
  int64_t count = 1;
  for (size_t axis = first; axis < shape.size(); ++axis) {
    if (__builtin_mul_overflow(count, shape[axis], &count) || count > kLimit) {
      fail("A tensor of shape %s is too large.", describe(shape).c_str());
    }
  }
  return count;
}

Shape Tensor::shape_with_rows(int64_t rows) const {
  Shape result = shape;
  result[0] = rows;
  return result;
}

void Tensor::require_rank(size_t rank) const {
  if (*this && shape.size() != rank) fail("%s has shape %s, but needs rank %zu.", name, describe(shape).c_str(), rank);
}

void Tensor::require_rank_at_least(size_t rank, const char* advice) const {
  if (*this && shape.size() < rank) {
    fail("%s has shape %s, but needs rank %zu or more.%s", name, describe(shape).c_str(), rank, advice);
  }
}

void Tensor::require_shape(const Shape& expected, const char* owner) const {
  if (*this && shape != expected) {
    fail("%s has shape %s, but needs %s's shape, %s.", name, describe(shape).c_str(), owner,
         describe(expected).c_str());
  }
}

}  // namespace ort_ops
