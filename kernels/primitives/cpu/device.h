// A call on the CPU: threads and memory.
#pragma once

#include "plugin/call.h"
#include "primitives/integers.h"

namespace ort_ops {

class Cpu final : public Call {
 public:
  static constexpr const char* kProvider = "CPUExecutionProvider";
  static constexpr bool kIsHost = true;
  // Elements that make a task worth handing to another thread.
  static constexpr int64_t kTaskSize = 1 << 16;

  Cpu(const Node& node, OrtKernelContext* context) : Call(node, context) {}

  // Calls `body(begin, end)`, which must not throw, on ranges that cover `count` items of `item_size` elements.
  // The ranges do not depend on the number of threads.
  template <class Body>
  void parallel_for(int64_t count, int64_t item_size, const Body& body) {
    run_tasks(count, ceil_div(kTaskSize, item_size), &body,
              [](const void* erased, int64_t begin, int64_t end) { (*static_cast<const Body*>(erased))(begin, end); });
  }

  template <class T>
  void fill_zeros(T* data, int64_t count) {
    parallel_for(count, 1, [&](int64_t begin, int64_t end) { memset(data + begin, 0, (end - begin) * sizeof(T)); });
  }

  template <class T>
  void copy(const T* from, int64_t count, T* to) {
    parallel_for(count, 1,
                 [&](int64_t begin, int64_t end) { memmove(to + begin, from + begin, (end - begin) * sizeof(T)); });
  }

  const int64_t* read_back(const int64_t* data, int64_t /*count*/) { return data; }

 private:
  void* allocate(size_t bytes) override;
  void run_tasks(int64_t count, int64_t grain, const void* body, void (*invoke)(const void*, int64_t, int64_t));
};

}  // namespace ort_ops
