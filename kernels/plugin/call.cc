#include "plugin/call.h"

namespace ort_ops {

void Call::free_scratch(size_t kept) {
  for (size_t index = kept; index < scratch_.size(); ++index) {
    if (!scratch_[index]) continue;
    if (OrtStatus* status = api_.AllocatorFree(node_.allocator.get(), scratch_[index])) api_.ReleaseStatus(status);
  }
  scratch_.resize(kept);
}

Tensor Call::input(size_t index) const {
  const std::vector<Parameter>& listed = node_.signature.inputs;
  const bool is_further = node_.signature.is_open_ended && index >= listed.size();
  const Parameter& parameter = is_further ? listed.back() : listed[index % listed.size()];
  Tensor tensor;
  tensor.name = parameter.name;
  const OrtValue* value = nullptr;
  if (index < node_.input_count) check(api_, api_.KernelContext_GetInput(context_, index, &value));
  if (!value) {
    if (!(parameter.traits & kOptional)) fail("%s is required.", tensor.name);
    return tensor;
  }

  describe_value(value, tensor);
  check_type(tensor, parameter.traits);

  void* address = nullptr;
  check(api_, api_.GetTensorMutableData(const_cast<OrtValue*>(value), &address));
  tensor.address = address;
  return tensor;
}

void Call::describe_value(const OrtValue* value, Tensor& tensor) const {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api_.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  check(api_, api_.GetTensorElementType(info, &tensor.type));
  check(api_, api_.GetDimensionsCount(info, &rank));
  tensor.shape.resize(rank);
  check(api_, api_.GetDimensions(info, tensor.shape.data(), rank));
}

void Call::check_type(const Tensor& tensor, unsigned traits) const {
  const ElementType needed = type_of(traits, node_.type);
  const bool takes_int64 = traits & kFloatOrInt64;
  if ((traits & kAnyType) || tensor.type == needed || (takes_int64 && tensor.type == ElementType::kInt64)) return;
  const bool is_tied = !(traits & (kInt64 | kWide | kUInt8 | kFloat64 | kBool));
  const std::string owner = is_tied ? node_.signature.inputs[0].name + std::string("'s type, ") : "";
  const std::string expected = owner + describe(needed) + (takes_int64 ? ", or int64" : "");
  fail("%s has type %s, but needs %s. Cast it.", tensor.name, describe(tensor.type).c_str(), expected.c_str());
}

OrtValue* Call::output_value(size_t index, const Shape& shape) {
  element_count(shape);  // fails on an absurd size
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  if (!value) throw std::runtime_error("ONNX Runtime did not allocate an output.");
  return value;
}

ElementType Call::output_type(size_t index, const Shape& shape) {
  Tensor tensor;
  describe_value(output_value(index, shape), tensor);
  return tensor.type;
}

void* Call::allocate_output(size_t index, const Shape& shape) {
  if (!node_.wanted_outputs.at(index)) return nullptr;
  void* address = nullptr;
  check(api_, api_.GetTensorMutableData(output_value(index, shape), &address));
  return address;
}

void* Call::allocate_scratch(size_t bytes) {
  if (bytes == 0) return nullptr;
  void*& memory = scratch_.emplace_back(nullptr);
  memory = allocate(bytes);
  if (!memory) throw std::runtime_error("Could not allocate " + std::to_string(bytes) + " bytes of scratch memory.");
  return memory;
}

}  // namespace ort_ops
