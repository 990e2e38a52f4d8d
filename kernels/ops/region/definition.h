// What a Region node stands for. The package defines it in this process, and the node holds only a key to it, so that
// no model can bring code of its own.
#pragma once

#include <memory>

#include "ops/region/program.h"
#include "plugin/call.h"

namespace ort_ops::region {

// Each size is given as a slot: a place in the node's first input.
struct Operand {
  ElementType type;
  std::vector<int64_t> sizes;  // an input has one, its number of elements
};

struct Launch {
  void* function;
  int64_t blocks, threads;  // the first is a slot
  std::vector<int64_t> arguments;
};

struct Definition {
  std::vector<Operand> inputs, outputs;
  std::vector<Launch> launches;  // of compiled kernels
  Program program;               // if there are none
};

// Fails for an unknown key.
std::shared_ptr<const Definition> find_definition(int64_t key);

struct Buffer {
  void* data;
  ElementType type;
  int64_t count;
};

// The sizes, and then the inputs and outputs, checked and allocated.
struct Bound {
  Bound(Call& call, const Definition& definition);

  // Calls `start(launch, blocks, parameters)` for each launch that has any work.
  template <class Start>
  void each_launch(const Definition& definition, const Start& start) {
    for (const Launch& launch : definition.launches) {
      std::vector<void*> parameters;
      for (Buffer& buffer : buffers) parameters.push_back(&buffer.data);
      for (const int64_t slot : launch.arguments) parameters.push_back(const_cast<int64_t*>(sizes + slot));
      if (sizes[launch.blocks] > 0) start(launch, sizes[launch.blocks], parameters.data());
    }
  }

  const int64_t* sizes;
  std::vector<Buffer> buffers;
};

// Each device defines `run_region(call, definition, bound)`.
struct Region {
  static Signature signature() {
    Signature found{"ai.ort_ops.generated", "Region", {{"Sizes", kInt64 | kOnHost}, {"Input", kAnyType}}, {{"Output"}}};
    found.is_open_ended = true;
    return found;
  }

  explicit Region(const Attributes& attributes) : definition(find_definition(attributes.integer("key", 0))) {}

  template <class T, class Device>
  void run(Device& call) const {
    Bound bound(call, *definition);
    run_region(call, *definition, bound);
  }

  std::shared_ptr<const Definition> definition;
};

}  // namespace ort_ops::region
