#include "primitives/cpu/device.h"

#include "primitives/cpu/chunks.h"

namespace ort_ops {

void* Cpu::allocate(size_t bytes) {
  void* memory = nullptr;
  check(api_, api_.AllocatorAlloc(node_.allocator.get(), bytes, &memory));
  return memory;
}

void Cpu::run_tasks(int64_t count, int64_t grain, const void* body, void (*invoke)(const void*, int64_t, int64_t)) {
  if (count == 0) return;
  auto task = [&](size_t index) {
    const int64_t begin = index * grain;
    invoke(body, begin, lesser(begin + grain, count));
    cpu::finish_streaming();
  };
  if (count <= grain) return task(0);
  const auto call_task = [](void* erased, size_t index) { (*static_cast<decltype(task)*>(erased))(index); };
  check(api_, api_.KernelContext_ParallelFor(context_, call_task, ceil_div(count, grain), 0, &task));
}

}  // namespace ort_ops
