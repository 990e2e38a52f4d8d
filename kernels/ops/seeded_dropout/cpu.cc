#include "ops/seeded_dropout/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/rows.h"

namespace ort_ops {
namespace cpu {
namespace {

template <class A>
void drop(const DropoutMask<A> mask, int64_t begin, int64_t end, Source<A>&& x, Sink<A> y) {
  for_each_chunk(end - begin, [&](int64_t done, int count) {
    const A* values = x(begin + done, count);
    y(begin + done, count, [=, base = residue(begin + done)](int i) { return values[i] * mask.factor(base, i); });
  });
}

}  // namespace
}  // namespace cpu

template <class T>
void evaluate(Cpu& call, const DropoutPass<T>& pass) {
  call.parallel_for(pass.size, cpu::kRowCost,
                    [&](int64_t begin, int64_t end) { cpu::drop<Wide<T>>(pass.mask(), begin, end, pass.x, pass.y); });
}

static const Registration<Cpu, SeededDropout> registration;

}  // namespace ort_ops
