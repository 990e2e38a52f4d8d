#include "ops/conv2d/cudnn.cuh"

#include <array>
#include <map>
#include <mutex>
#include <set>

#include "primitives/lru_cache.h"
#include "vendor/cudnn.cuh"

namespace ort_ops::cudnn {
namespace {

using Integers = std::vector<int64_t>;
constexpr int kAlignment = 16;
enum TensorId { kImageId = 1, kFilterId, kOutputId };

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(int status) {
  if (status) throw std::runtime_error(std::string("cuDNN failed: ") + api().error_text(status));
}

// cuDNN's descriptors point to one another, so each keeps alive those that it was given.
class Descriptor {
 public:
  explicit Descriptor(Kind kind) {
    void* created = nullptr;
    check(api().create(int(kind), &created));
    own_.reset(created, api().destroy);
  }

  void* address() const { return own_.get(); }
  bool finalize() { return api().finalize(address()) == 0; }
  Descriptor& finish() { return check(api().finalize(address())), *this; }

  template <class Value>
  Descriptor& set(int attribute, Type type, const Value& value, int64_t count = 1) {
    return check(api().set(address(), attribute, int(type), count, &value)), *this;
  }
  Descriptor& set(int attribute, const Integers& values) {
    return set(attribute, Type::kInt64, values[0], values.size());
  }
  Descriptor& set(int attribute, const Descriptor& other) {
    keep(other);
    return set(attribute, Type::kDescriptor, other.address());
  }
  void keep(const Descriptor& other) { kept_.push_back(other); }

  // Returns how many values there were.
  int64_t get(int attribute, Type type, void* values, int64_t most = 1) const {
    int64_t count = 0;
    check(api().get(address(), attribute, int(type), most, &count, values));
    return lesser(count, most);
  }

  // As a set of bits.
  uint64_t notes(int attribute, Type type) const {
    int listed[32];
    uint64_t bits = 0;
    for (int64_t i = get(attribute, type, listed, std::size(listed)); i-- > 0;) bits |= uint64_t{1} << listed[i] % 64;
    return bits;
  }

 private:
  std::vector<Descriptor> kept_;
  std::shared_ptr<void> own_;
};

struct Problem {
  Convolution conv;
  Result result;
  ElementType type;

  DataType data_type() const {
    if (type == ElementType::kFloat32) return kFloat;
    return type == ElementType::kFloat64 ? kDouble : type == ElementType::kFloat16 ? kHalf : kBFloat16;
  }

  Descriptor tensor(TensorId id, int64_t count, int64_t height, int64_t width, int64_t channels) const {
    return Descriptor(Kind::kTensor)
        .set(kTensorType, Type::kDataType, data_type())
        .set(kTensorSizes, Integers{count, channels, height, width})
        .set(kTensorStrides, Integers{height * width * channels, 1, width * channels, channels})
        .set(kTensorId, Integers{id})
        .set(kTensorAlignment, Integers{kAlignment})
        .finish();
  }

  Descriptor operation() const {
    const auto& [images, down, across] = conv.windows;
    const bool is_double = data_type() == kDouble;
    Descriptor window(Kind::kConvolution);
    window.set(kComputeType, Type::kDataType, is_double ? kDouble : kFloat)
        .set(kConvolutionMode, Type::kConvolutionMode, kCrossCorrelation)
        .set(kSpatialRank, Integers{2})
        .set(kDilations, Integers{down.dilation, across.dilation})
        .set(kFilterStrides, Integers{down.stride, across.stride})
        .set(kPadsBefore, Integers{down.before, across.before})
        .set(kPadsAfter, Integers{down.after, across.after})
        .finish();
    const Operation names = result == Result::kOutput  ? kForward
                            : result == Result::kImage ? kBackwardData
                                                       : kBackwardFilter;
    Descriptor operation(names.kind);
    operation.set(names.image, tensor(kImageId, images, down.size, across.size, conv.channels))
        .set(names.filter, tensor(kFilterId, conv.filters, down.taps, across.taps, conv.group_channels()))
        .set(names.output, tensor(kOutputId, images, down.count, across.count, conv.filters))
        .set(names.convolution, window);
    return is_double ? operation.set(names.alpha, Type::kDouble, 1.0).set(names.beta, Type::kDouble, 0.0)
                     : operation.set(names.alpha, Type::kFloat, 1.0f).set(names.beta, Type::kFloat, 0.0f);
  }

  bool accepts(const Descriptor& configuration) const {
    Descriptor engine(Kind::kEngine);
    void* address = engine.address();
    configuration.get(kConfigurationEngine, Type::kDescriptor, &address);
    uint64_t banned = 1 << kNarrowsInputs | 1 << kNarrowSums | 1 << kFft | 1 << kNondeterministic | 1 << kWinograd;
    if (data_type() == kFloat && !conv.tf32) banned |= 1 << kTensorCore;
    return !(engine.notes(kNumericalNotes, Type::kNumericalNote) & banned) &&
           !(engine.notes(kBehaviourNotes, Type::kBehaviourNote) & 1 << kCompilesAtRunTime);
  }

  // Of the image, the filter and the output.
  std::array<int64_t, 3> bytes() const {
    const int64_t size = data_type() == kDouble ? 8 : data_type() == kFloat ? 4 : 2;
    return {conv.windows.pixels() * conv.channels * size, conv.depth() * conv.filters * size,
            conv.windows.count() * conv.filters * size};
  }

  // Enough for an engine that copies all three tensors into another layout. Without tensor cores, the faster engines
  // for the weights' gradient need more.
  int64_t workspace_limit() const {
    return (64 << 20) + (data_type() == kFloat && !conv.tf32 ? 4 : 1) * (bytes()[0] + bytes()[1] + bytes()[2]);
  }

  Integers key(int device) const {
    Integers key{device,        int(result),  int(type),   conv.windows.images,
                 conv.channels, conv.filters, conv.groups, conv.tf32};
    for (const Slide& s : {conv.windows.down, conv.windows.across})
      key.insert(key.end(), {s.size, s.taps, s.stride, s.dilation, s.before});
    return key;
  }
};

struct Plan {
  Descriptor descriptor;
  int64_t workspace;
};

std::vector<Descriptor> suggestions(const Descriptor& graph, HeuristicsMode mode) {
  constexpr int kMost = 64;
  Descriptor heuristics(Kind::kHeuristics);
  if (!heuristics.set(kHeuristicsGraph, graph).set(kHeuristicsMode, Type::kHeuristicsMode, mode).finalize()) return {};
  std::vector<Descriptor> found;
  void* addresses[kMost];
  for (void*& address : addresses) address = found.emplace_back(Kind::kConfiguration).address();
  found.erase(found.begin() + heuristics.get(kHeuristicsResults, Type::kDescriptor, addresses, kMost), found.end());
  for (Descriptor& configuration : found) configuration.keep(heuristics);
  return found;
}

// Null if there is none.
std::shared_ptr<Plan> make_plan(void* handle, const Problem& problem) {
  Descriptor operation = problem.operation(), graph(Kind::kGraph);
  if (!operation.finalize()) return nullptr;
  if (!graph.set(kGraphOperations, operation).set(kGraphHandle, Type::kHandle, handle).finalize()) return nullptr;
  // The thorough heuristics take 20 ms for each problem, and their engines are no faster.
  for (const HeuristicsMode mode : {kQuick, kThorough, kFallback}) {
    for (const Descriptor& configuration : suggestions(graph, mode)) {
      if (!problem.accepts(configuration)) continue;
      Plan plan{Descriptor(Kind::kPlan), 0};
      plan.descriptor.set(kPlanHandle, Type::kHandle, handle).set(kPlanConfiguration, configuration);
      if (!plan.descriptor.finalize()) continue;
      plan.descriptor.get(kPlanWorkspace, Type::kInt64, &plan.workspace);
      if (plan.workspace <= problem.workspace_limit()) return std::make_shared<Plan>(std::move(plan));
    }
  }
  return nullptr;
}

// Neither a handle nor a plan may be used by two threads at once. Never destroyed: CUDA may be gone by then.
struct Shared {
  static constexpr size_t kMostPlans = 4096;

  std::mutex mutex;
  std::map<int, void*> handles;  // by device
  LruCache<Integers, std::shared_ptr<Plan>> plans{kMostPlans};
  std::set<std::shared_ptr<Plan>> captured;  // kept for good, since a CUDA graph may rely on what its plans own
};

}  // namespace

bool run(Cuda& call, const Convolution& conv, Result result, const Tensors& tensors) {
  const Problem problem{conv, result, tensors.type};
  const int device = Cuda::device();

  static Shared& shared = *new Shared;
  const std::lock_guard lock(shared.mutex);
  void*& handle = shared.handles[device];
  if (!handle) check(api().create_handle(&handle));
  check(api().set_stream(handle, call.stream()));
  const auto& plan = shared.plans.get(problem.key(device), [&] { return make_plan(handle, problem); });
  if (!plan) return false;
  if (call.is_capturing()) shared.captured.insert(plan);

  // Some engines assume aligned tensors whatever they are told, so any other goes through a copy.
  const void* given[] = {tensors.image, tensors.filter, tensors.output};
  void* pointers[std::size(given)];
  const auto copy = [&](int index, const void* from, const void* to) {
    call.copy(static_cast<const char*>(from), problem.bytes()[index], static_cast<char*>(const_cast<void*>(to)));
  };
  for (int i = 0; i < int(std::size(given)); ++i) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(given[i]) % kAlignment == 0;
    pointers[i] = is_aligned ? const_cast<void*>(given[i]) : call.scratch<char>(problem.bytes()[i]);
    if (!is_aligned && i != int(result)) copy(i, given[i], pointers[i]);
  }

  Descriptor arguments(Kind::kArguments);
  arguments.set(kArgumentIds, Integers{kImageId, kFilterId, kOutputId})
      .set(kArgumentPointers, Type::kPointer, pointers, std::size(pointers))
      .set(kArgumentWorkspace, Type::kPointer, call.scratch<char>(plan->workspace))
      .finish();
  check(api().execute(handle, plan->descriptor.address(), arguments.address()));
  if (const int i = int(result); pointers[i] != given[i]) copy(i, pointers[i], given[i]);
  return true;
}

}  // namespace ort_ops::cudnn
