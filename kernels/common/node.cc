#include "common/node.h"

namespace ort_ops {
namespace {

template <class Value, class Getter>
Value attribute(const ort::Api& api, Getter get, const OrtKernelInfo* info, const char* name, Value fallback,
                const char* type) {
  Value value;
  OrtStatus* status = get(info, name, &value);
  if (!status) return value;
  // Only the message tells an attribute of the wrong type from an absent one.
  const bool wrong_type = strstr(api.GetErrorMessage(status), "match");
  api.ReleaseStatus(status);
  if (wrong_type) fail("%s must be %s.", name, type);
  return fallback;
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

Node::Node(const ort::Api& api, const OrtKernelInfo* info, const Signature& signature, ElementType type)
    : api(api), signature(signature), type(type), allocator(nullptr, api.ReleaseAllocator) {
  size_t output_count = 0;
  check(api, api.KernelInfo_GetInputCount(info, &input_count));
  check(api, api.KernelInfo_GetOutputCount(info, &output_count));
  wanted_outputs.resize(signature.outputs.size());
  for (size_t index = 0; index < output_count; ++index) {
    size_t size_with_terminator = 0;
    check(api, api.KernelInfo_GetOutputName(info, index, nullptr, &size_with_terminator));
    wanted_outputs.at(index) = size_with_terminator > 1;
  }
  OrtAllocator* device_allocator = nullptr;
  check(api, api.KernelInfoGetAllocator(info, ort::MemoryType::kDefault, &device_allocator));
  allocator.reset(device_allocator);
}

}  // namespace ort_ops
