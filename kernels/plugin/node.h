// One node of a model: what is known when the session is created. Shared by concurrent runs, so never changed.
#pragma once

#include <memory>

#include "plugin/signature.h"
#include "plugin/tensor.h"

namespace ort_ops {

// Throws if ONNX Runtime reported an error.
void check(const ort::Api& api, OrtStatus* status);

std::string node_name(const ort::Api& api, const OrtKernelInfo* info);

// Valid only in an operator's constructor.
class Attributes {
 public:
  Attributes(const ort::Api& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  float real(const char* name, float fallback) const;
  int64_t integer(const char* name, int64_t fallback) const;
  std::vector<int64_t> integers(const char* name, std::vector<int64_t> fallback) const;
  std::string text(const char* name, const char* fallback) const;

 private:
  const ort::Api& api_;
  const OrtKernelInfo* info_;
};

struct Node {
  Node(const ort::Api& api, const OrtKernelInfo* info, const Signature& signature, ElementType type);

  const ort::Api& api;
  const Signature& signature;
  ElementType type;
  size_t input_count = 0, repetitions = 1;
  std::vector<bool> wanted_outputs;
  std::unique_ptr<ort::Allocator, void (*)(ort::Allocator*)> allocator;
};

}  // namespace ort_ops
