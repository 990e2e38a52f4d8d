#include <algorithm>

#include "ops/first_fault/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/device.h"

namespace ort_ops {

template <class T>
void judge(Cpu&, const Verdict<T>& verdict) {
  verdict.write(std::find_if(verdict.bad, verdict.bad + verdict.count, [](uint8_t bad) { return bad; }) - verdict.bad);
}

static const Registration<Cpu, FirstFault> registration;

}  // namespace ort_ops
