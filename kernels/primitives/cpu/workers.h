// CPU tasks that need more working memory than a stack should hold.
#pragma once

#include <atomic>
#include <thread>

#include "primitives/cpu/device.h"

namespace ort_ops::cpu {

inline int64_t most_workers() {
  static const int64_t count = greater(std::thread::hardware_concurrency(), 1u);
  return count;
}

// Scratch memory that begins at a cache line.
template <class A>
A* aligned_scratch(Cpu& call, int64_t count) {
  const auto address = reinterpret_cast<uintptr_t>(call.scratch<A>(count + 64 / sizeof(A)));
  return reinterpret_cast<A*>(ceil_div(address, 64) * 64);
}

// Calls `body(task, memory)` for each task, with `size` values to itself. A thread keeps its memory from task to task.
template <class A, class Body>
void for_tasks(Cpu& call, int64_t tasks, int64_t size, const Body& body) {
  const int64_t workers = lesser(tasks, most_workers()), pitch = ceil_div(size, 16) * 16;
  A* memory = aligned_scratch<A>(call, element_count({workers, pitch}));
  std::atomic<int64_t> next = 0;
  call.parallel_for(workers, Cpu::kTaskSize, [&](int64_t worker, int64_t) {
    for (int64_t task; (task = next++) < tasks;) body(task, memory + worker * pitch);
  });
}

// `count` items from `first` on.
struct Span {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// Cuts `total` items into pieces of one size but for the last.
struct Pieces {
  int64_t total, size;

  // As even as a size of at most `most` allows that is a multiple of `unit`.
  static Pieces even(int64_t total, int64_t most, int64_t unit = 1) {
    return {total, greater(ceil_div(total, greater(ceil_div(total, most), 1) * unit), 1) * unit};
  }

  int64_t count() const { return ceil_div(total, size); }
  Span operator[](int64_t index) const { return {index * size, lesser(size, total - index * size)}; }
};

}  // namespace ort_ops::cpu
