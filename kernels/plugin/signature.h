// How an operator declares its name, inputs and outputs.
#pragma once

#include <vector>

#include "plugin/types.h"

namespace ort_ops {

constexpr const char* kPublicDomain = "ai.ort_ops";
constexpr const char* kInternalDomain = "ai.ort_ops.internal";

// A parameter with no type trait has the operator's float type, T. The first input decides T.
enum Trait : unsigned {
  kOptional = 1,
  kInt64 = 2,
  kFloatOrInt64 = 4,
  kAnyType = 8,
  kOnHost = 16,  // in host memory on every device
  kWide = 32,    // the type that T computes in
  kUInt8 = 64,
  kFloat64 = 128,
  kBool = 256,
};

// The type that these traits stand for on a node whose T is `type`.
inline ElementType type_of(unsigned traits, ElementType type) {
  if (traits & kInt64) return ElementType::kInt64;
  if (traits & kUInt8) return ElementType::kUInt8;
  if (traits & kBool) return ElementType::kBool;
  if (traits & kFloat64) return ElementType::kFloat64;
  return traits & kWide && type != ElementType::kFloat64 ? ElementType::kFloat32 : type;
}

struct Parameter {
  const char* name;
  unsigned traits = 0;
};

struct Signature {
  const char* domain;
  const char* name;
  std::vector<Parameter> inputs, outputs;
  // Whether a node may list all its inputs and outputs several times over, and so stand for that many nodes. None of
  // them may then be optional or on the host, and the outputs share one type.
  bool repeats = false;
  // Whether the last input and the last output each stand for any number of tensors, of any types.
  bool is_open_ended = false;
};

}  // namespace ort_ops
