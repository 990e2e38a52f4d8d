// The instructions that only read and write registers.
#pragma once

#include "ops/region/program.h"

namespace ort_ops::region {

// Runs one on `count` elements.
void compute(const Instruction& instruction, const void* const* registers, void* result, int count);

// Calls `visit` with a value of the type that is computed in.
template <class Visit>
void with_computed_type(int64_t type, const Visit& visit) {
  if (ElementType(type) == ElementType::kFloat32) return visit(float{});
  ElementType(type) == ElementType::kFloat64 ? visit(double{}) : visit(int64_t{});
}

// Likewise for a type in memory that computes in A.
template <class A, class Visit>
void with_stored_type(ElementType type, const Visit& visit) {
  if constexpr (std::is_same_v<A, float>) {
    if (type == ElementType::kFloat16) return visit(Float16{});
    if (type == ElementType::kBFloat16) return visit(BFloat16{});
    if (type == ElementType::kBool) return visit(uint8_t{});
  } else if constexpr (std::is_same_v<A, int64_t>) {
    if (type == ElementType::kInt32) return visit(int32_t{});
    if (type == ElementType::kInt8) return visit(int8_t{});
    if (type == ElementType::kUInt8) return visit(uint8_t{});
  }
  visit(A{});
}

}  // namespace ort_ops::region
