#include <algorithm>

#include "ops/region/tiles.h"
#include "plugin/registry.h"
#include "primitives/cpu/chunks.h"

namespace ort_ops::region {
namespace {

constexpr int64_t kMostTasks = 128, kMostParts = 32, kLeastTask = 1 << 14, kLeastColumns = 256;

struct Cut {
  size_t loop;
  cpu::Pieces pieces;
};

// The outermost loop that gives enough tasks, or else the one that gives most. It depends on the sizes alone, as the
// order of a sum must. Each piece of a reduced loop needs totals of its own.
Cut choose_cut(const Plan& plan) {
  const int64_t total = element_count(plan.extents), wanted = std::clamp<int64_t>(total / kLeastTask, 1, kMostTasks);
  int64_t results = 1, most = 0;
  for (size_t loop = 0; loop < plan.program.loops.size(); ++loop) {
    if (!plan.program.loops[loop].is_reduced) results *= plan.extent_of(loop);
  }
  Cut cut{};
  for (size_t loop = 0; loop < plan.extents.size(); ++loop) {
    const int64_t extent = plan.extents[loop], from_inside = plan.extents.size() - 1 - loop;
    const int64_t unit = from_inside == 0 ? kLeastColumns : from_inside == 1 ? plan.rows : 1;
    int64_t tasks = lesser(ceil_div(extent, unit), wanted);
    if (plan.program.loops[loop].is_reduced)
      tasks = std::clamp<int64_t>(total / results / 32, 1, lesser(tasks, kMostParts));
    if (tasks > 2 * most) most = tasks, cut = {loop, cpu::Pieces::even(extent, ceil_div(extent, tasks), unit)};
  }
  return cut;
}

// ONNX Runtime may leave a float16 value unrounded for one region and round it for the next. Unless all see the same
// numbers, a maximum that one has found equals no entry in another.
void round_widened_inputs(Cpu& call, const Definition& definition, Bound& bound) {
  for (size_t number = 0; number < definition.inputs.size(); ++number) {
    Buffer& buffer = bound.buffers[number];
    if (buffer.type == definition.inputs[number].type) continue;
    const float* widened = static_cast<const float*>(buffer.data);
    Float16* rounded = call.scratch<Float16>(buffer.count);
    call.parallel_for(buffer.count, 1, [&](int64_t begin, int64_t end) {
      cpu::write(widened + begin, end - begin, rounded + begin, /*streaming=*/false);
    });
    buffer = {rounded, ElementType::kFloat16, buffer.count};
  }
}

void interpret(Cpu& call, const Program& program, const Bound& bound) {
  const Plan plan(program, bound);
  const Cut cut = choose_cut(plan);
  const int64_t tasks = cut.pieces.count(), parts = program.loops[cut.loop].is_reduced ? tasks : 1;
  std::vector<void*> totals(program.instructions.size());
  for (size_t number = 0; number < totals.size(); ++number) {
    const Instruction& each = program.instructions[number];
    if (!each.folds()) continue;
    const int64_t count = parts * bound.buffers[each.detail].count;
    clear(each, totals[number] = call.scratch<int64_t>(count), count);
  }
  cpu::for_tasks<int64_t>(call, tasks, plan.memory(), [&](int64_t task, int64_t* memory) {
    Task(plan, cut.loop, cut.pieces[task], totals.data(), parts > 1 ? task : 0, memory).run();
  });
  for (size_t number = 0; number < totals.size(); ++number) {
    if (!totals[number]) continue;
    const Instruction& each = program.instructions[number];
    call.parallel_for(bound.buffers[each.detail].count, parts, [&](int64_t begin, int64_t end) {
      finish(each, totals[number], parts, bound.buffers[each.detail], begin, end);
    });
  }
}

}  // namespace

void run_region(Cpu& call, const Definition& definition, Bound& bound) {
  round_widened_inputs(call, definition, bound);
  if (definition.launches.empty()) return interpret(call, definition.program, bound);
  // CUDA's source, compiled for the host: so it is tested on machines without a GPU.
  bound.each_launch(definition, [](const Launch& launch, int64_t blocks, void** parameters) {
    reinterpret_cast<void (*)(int64_t, int64_t, void**)>(launch.function)(blocks, launch.threads, parameters);
  });
}

static const UntypedRegistration<Cpu, Region> registration;

}  // namespace ort_ops::region
