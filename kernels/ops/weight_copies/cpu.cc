#include "ops/weight_copies/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"

namespace ort_ops {

template <class From, class To>
void copy_all(Cpu& call, const std::vector<RowCopy<From, To>>& copies) {
  std::vector<std::pair<const RowCopy<From, To>*, int64_t>> tasks;
  for (const auto& copy : copies) {
    for (int64_t begin = 0; begin < copy.size; begin += Cpu::kTaskSize) tasks.emplace_back(&copy, begin);
  }
  call.parallel_for(tasks.size(), Cpu::kTaskSize, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const auto [copy, begin] = tasks[task];
      const int64_t end = lesser(begin + Cpu::kTaskSize, copy->size);
      for (int64_t i = begin, count; i < end; i += count) {
        const int64_t row = i / copy->width, column = i % copy->width;
        const From* from = copy->from + row * copy->from_stride + column;
        To* to = copy->to + row * copy->to_stride + column;
        count = lesser(lesser(end - i, copy->width - column), cpu::kChunkSize);
        if constexpr (std::is_same_v<From, To>) {
          memcpy(to, from, count * sizeof(To));
        } else {
          cpu::write(from, count, to, false);
        }
      }
    }
  });
}

static const Registration<Cpu, Narrow, JoinThree, SplitThree> registration;

}  // namespace ort_ops
