// How an operator declares its name, inputs and outputs.
#pragma once

#include <vector>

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
};

struct Parameter {
  const char* name;
  unsigned traits = 0;
};

struct Signature {
  const char* domain;
  const char* name;
  std::vector<Parameter> inputs, outputs;
};

}  // namespace ort_ops
