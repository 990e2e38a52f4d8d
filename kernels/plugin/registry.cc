// The boundary with ONNX Runtime: no exception gets past this file.
#include "plugin/registry.h"

#include <atomic>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>

namespace ort_ops {
namespace {

struct Entry : ort::CustomOp {
  Signature signature;
  const char* provider;
  ElementType type;
  KernelFactory factory;
};

struct Instance {
  std::string label;
  Node node;
  std::unique_ptr<Kernel> kernel;
};

// A deque, since ONNX Runtime keeps pointers to the entries.
std::deque<Entry>& entries() {
  static auto* all = new std::deque<Entry>;
  return *all;
}

const Entry& entry(const ort::CustomOp* op) { return *static_cast<const Entry*>(op); }
unsigned input_traits(const ort::CustomOp* op, size_t index) { return entry(op).signature.inputs[index].traits; }
unsigned output_traits(const ort::CustomOp* op, size_t index) { return entry(op).signature.outputs[index].traits; }

// To ONNX Runtime, the last parameter of an operator that repeats stands for all further ones.
ort::Presence presence(const Signature& signature, const std::vector<Parameter>& parameters, size_t index) {
  if ((signature.repeats || signature.is_open_ended) && index + 1 == parameters.size()) return ort::Presence::kVariadic;
  return parameters[index].traits & kOptional ? ort::Presence::kOptional : ort::Presence::kRequired;
}

template <class Action>
OrtStatus* guarded(const ort::Api& api, const std::string& label, Action action) noexcept {
  const auto status = [&](ort::ErrorCode code, const char* reason) {
    char message[4096];
    snprintf(message, sizeof(message), "%.1000s: %s", label.c_str(), reason);
    return api.CreateStatus(code, message);
  };
  try {
    action();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return status(ort::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return status(ort::ErrorCode::kFail, error.what());
  } catch (...) {
    return status(ort::ErrorCode::kFail, "An unknown error occurred.");
  }
}

OrtStatus* create_instance(const ort::CustomOp* op, const ort::Api* api, const OrtKernelInfo* info, void** instance) {
  const Entry& self = entry(op);
  std::string label;
  return guarded(*api, label, [&] {
    label = self.signature.name + (" '" + node_name(*api, info) + "'");
    *instance = new Instance{label, Node(*api, info, self.signature, self.type), self.factory(Attributes(*api, info))};
  });
}

OrtStatus* run_instance(void* instance, OrtKernelContext* context) {
  const Instance& self = *static_cast<const Instance*>(instance);
  return guarded(self.node.api, self.label, [&] { self.kernel->run(self.node, context); });
}

// There is no shape callback: through it, ONNX Runtime takes unknown dimensions for known ones.
ort::CustomOp callbacks() {
  using Op = const ort::CustomOp*;
  ort::CustomOp table{};
  table.version = ort::kApiVersion;
  table.GetName = [](Op op) { return entry(op).signature.name; };
  table.GetExecutionProviderType = [](Op op) { return entry(op).provider; };
  table.GetInputTypeCount = [](Op op) { return entry(op).signature.inputs.size(); };
  table.GetOutputTypeCount = [](Op op) { return entry(op).signature.outputs.size(); };
  // The first input picks the kernel. Call::input checks the others, with a message that names them.
  table.GetInputType = [](Op op, size_t index) { return index == 0 ? entry(op).type : ElementType::kAny; };
  table.GetOutputType = [](Op op, size_t index) {
    return entry(op).signature.is_open_ended ? ElementType::kAny : type_of(output_traits(op, index), entry(op).type);
  };
  table.GetInputCharacteristic = [](Op op, size_t index) {
    return presence(entry(op).signature, entry(op).signature.inputs, index);
  };
  table.GetOutputCharacteristic = [](Op op, size_t index) {
    return presence(entry(op).signature, entry(op).signature.outputs, index);
  };
  table.GetVariadicInputMinArity = [](Op op) { return int{!entry(op).signature.is_open_ended}; };
  table.GetVariadicOutputMinArity = [](Op) { return 1; };
  table.GetVariadicInputHomogeneity = [](Op op) { return int{entry(op).signature.inputs.size() == 1}; };
  table.GetVariadicOutputHomogeneity = [](Op op) { return int{!entry(op).signature.is_open_ended}; };
  table.GetInputMemoryType = [](Op op, size_t index) {
    return input_traits(op, index) & kOnHost ? ort::MemoryType::kHostInput : ort::MemoryType::kDefault;
  };
  table.CreateKernelV2 = create_instance;
  table.KernelComputeV2 = run_instance;
  table.KernelDestroy = [](void* instance) { delete static_cast<Instance*>(instance); };
  return table;
}

using Domains = std::map<std::string, OrtCustomOpDomain*>;

Domains create_domains(const ort::Api& api) {
  Domains domains;
  for (const Entry& op : entries()) {
    OrtCustomOpDomain*& domain = domains[op.signature.domain];
    if (!domain) check(api, api.CreateCustomOpDomain(op.signature.domain, &domain));
    check(api, api.CustomOpDomain_Add(domain, &op));
  }
  return domains;
}

// Domains must outlive every session, so each runtime in the process gets one set, for good.
const Domains& domains_for(const ort::Api& api) {
  static std::mutex mutex;
  static auto* by_runtime = new std::map<const ort::Api*, Domains>;
  const std::lock_guard lock(mutex);
  Domains& domains = (*by_runtime)[&api];
  if (domains.empty()) domains = create_domains(api);
  return domains;
}

std::atomic<const ort::Api*> latest_api{nullptr};

}  // namespace

const ort::Api* latest_runtime() { return latest_api; }

void register_kernel(Signature signature, const char* provider, ElementType type, KernelFactory factory) {
  entries().push_back({callbacks(), std::move(signature), provider, type, factory});
}

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                               const ort::ApiBase* base) {
  const ort::Api* api = base->GetApi(ort::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ort::ErrorCode::kFail, "ort-ops needs ONNX Runtime 1.18 or later.");
  latest_api = api;
  return guarded(*api, "ort-ops", [&] {
    for (const auto& [name, domain] : domains_for(*api)) check(*api, api->AddCustomOpDomain(options, domain));
  });
}

}  // namespace ort_ops
