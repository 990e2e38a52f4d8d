#include "plugin/node.h"

namespace ort_ops {
namespace {

// Whether the attribute is there.
bool found(const ort::Api& api, OrtStatus* status, const char* name, const char* type) {
  if (!status) return true;
  // Only the message tells an attribute of the wrong type from an absent one.
  const char* message = api.GetErrorMessage(status);
  const bool wrong_type = strstr(message, "match") || strstr(message, "expected");
  api.ReleaseStatus(status);
  if (wrong_type) fail("%s must be %s.", name, type);
  return false;
}

template <class Value, class Getter>
Value attribute(const ort::Api& api, Getter get, const OrtKernelInfo* info, const char* name, Value fallback,
                const char* type) {
  Value value;
  return found(api, get(info, name, &value), name, type) ? value : fallback;
}

template <class List, class Getter>
List listed(const ort::Api& api, Getter get, const OrtKernelInfo* info, const char* name, List fallback,
            const char* type) {
  size_t size = 0;
  if (!found(api, get(info, name, nullptr, &size), name, type)) return fallback;
  List entries(size, 0);
  if (size > 0) check(api, get(info, name, entries.data(), &size));
  return entries;
}

}  // namespace

void check(const ort::Api& api, OrtStatus* status) {
  if (!status) return;
  const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owner(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

std::string node_name(const ort::Api& api, const OrtKernelInfo* info) {
  size_t size = 0;
  check(api, api.KernelInfo_GetNodeName(info, nullptr, &size));
  std::vector<char> name(size + 1);
  check(api, api.KernelInfo_GetNodeName(info, name.data(), &size));
  return name.data();
}

float Attributes::real(const char* name, float fallback) const {
  return attribute(api_, api_.KernelInfoGetAttribute_float, info_, name, fallback, "a float");
}

int64_t Attributes::integer(const char* name, int64_t fallback) const {
  return attribute(api_, api_.KernelInfoGetAttribute_int64, info_, name, fallback, "an integer");
}

std::vector<int64_t> Attributes::integers(const char* name, std::vector<int64_t> fallback) const {
  return listed(api_, api_.KernelInfoGetAttributeArray_int64, info_, name, std::move(fallback), "a list of integers");
}

std::string Attributes::text(const char* name, const char* fallback) const {
  return listed(api_, api_.KernelInfoGetAttribute_string, info_, name, std::string(fallback), "a string").c_str();
}

Node::Node(const ort::Api& api, const OrtKernelInfo* info, const Signature& signature, ElementType type)
    : api(api), signature(signature), type(type), allocator(nullptr, api.ReleaseAllocator) {
  size_t output_count = 0;
  check(api, api.KernelInfo_GetInputCount(info, &input_count));
  check(api, api.KernelInfo_GetOutputCount(info, &output_count));
  if (signature.repeats) {
    repetitions = input_count / signature.inputs.size();
    if (input_count % signature.inputs.size() || output_count != repetitions * signature.outputs.size()) {
      fail("has %zu inputs and %zu outputs, but needs %zu and %zu for each tensor.", input_count, output_count,
           signature.inputs.size(), signature.outputs.size());
    }
  }
  wanted_outputs.resize(signature.is_open_ended ? output_count : repetitions * signature.outputs.size());
  for (size_t index = 0; index < output_count; ++index) {
    size_t size_with_terminator = 0;
    check(api, api.KernelInfo_GetOutputName(info, index, nullptr, &size_with_terminator));
    wanted_outputs.at(index) = size_with_terminator > 1;
  }
  ort::Allocator* device_allocator = nullptr;
  check(api, api.KernelInfoGetAllocator(info, ort::MemoryType::kDefault, &device_allocator));
  allocator.reset(device_allocator);
}

}  // namespace ort_ops
