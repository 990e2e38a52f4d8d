// Sums tensors over the processes of a run. Send packs them into a bucket and starts the sum; Receive waits for it and
// unpacks. The package owns the buckets and talks to MPI or NCCL; a node holds only a key to its bucket.
#pragma once

#include <utility>

#include "plugin/call.h"

namespace ort_ops::exchange {

enum Request : int64_t { kLocate, kStart, kWait };

// The bucket's address. Fails unless there is one with this key and size, on that side of the bus.
char* ask(int64_t key, Request request, int64_t bytes, bool is_on_gpu);

// Of `size` bytes, a multiple of 4. Each device defines `copy_all(call, copies)`.
struct Copy {
  const char* source;
  char* target;
  int64_t size;
};

inline int64_t padded(int64_t bytes) { return (bytes + 15) / 16 * 16; }

inline int64_t width_of(ElementType type) {
  if (type != ElementType::kFloat32 && type != ElementType::kFloat64) fail("A bucket holds float32 or float64.");
  return type == ElementType::kFloat32 ? 4 : 8;
}

// The tokens hold nothing. They chain the nodes, so that all processes start their sums in one order.
struct Send {
  static Signature signature() {
    return {"ai.ort_ops.generated", "Send", {{"After", kInt64}, {"X", kAnyType}}, {{"Token"}}, false, true};
  }

  explicit Send(const Attributes& attributes)
      : key(attributes.integer("key", 0)), count(attributes.integer("count", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    std::vector<Copy> copies;
    int64_t bytes = 0;
    for (int64_t index = 1; index <= count; ++index) {
      const Tensor x = call.input(index);
      copies.push_back({x.data<char>(), nullptr, x.size() * width_of(x.type)});
      bytes += padded(copies.back().size);
    }
    char* place = ask(key, kLocate, bytes, !Device::kIsHost);
    for (Copy& copy : copies) copy.target = std::exchange(place, place + padded(copy.size));
    copy_all(call, copies);
    call.template output<int64_t>(0, {1});
    ask(key, kStart, bytes, !Device::kIsHost);
  }

  int64_t key, count;
};

// The attribute `sizes` holds the outputs' shapes one after the other, and `ranks` their lengths.
struct Receive {
  static Signature signature() {
    return {"ai.ort_ops.generated", "Receive", {{"Token", kInt64}, {"Unread", kAnyType}}, {{"Y"}}, false, true};
  }

  explicit Receive(const Attributes& attributes) : key(attributes.integer("key", 0)) {
    const std::vector<int64_t> sizes = attributes.integers("sizes", {});
    auto next = sizes.begin();
    for (const int64_t rank : attributes.integers("ranks", {})) {
      if (rank < 0 || rank > sizes.end() - next) fail("ranks must add up to the length of sizes.");
      shapes.emplace_back(next, next + rank);
      next += rank;
    }
  }

  template <class T, class Device>
  void run(Device& call) const {
    std::vector<Copy> copies;
    int64_t bytes = 0;
    for (size_t index = 0; index < shapes.size(); ++index) {
      char* y = call.template output<char>(index, shapes[index]);
      copies.push_back({nullptr, y, element_count(shapes[index]) * width_of(call.output_type(index, shapes[index]))});
      bytes += padded(copies.back().size);
    }
    const char* place = ask(key, kWait, bytes, !Device::kIsHost);
    for (Copy& copy : copies) copy.source = std::exchange(place, place + padded(copy.size));
    copy_all(call, copies);
  }

  int64_t key;
  std::vector<Shape> shapes;
};

}  // namespace ort_ops::exchange
