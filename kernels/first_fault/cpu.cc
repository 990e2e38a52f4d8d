#include <algorithm>

#include "common/cpu/device.h"
#include "common/registry.h"
#include "first_fault/operator.h"

namespace ort_ops {

template <class T>
void judge(Cpu&, const Verdict<T>& verdict) {
  verdict.write(std::find_if(verdict.bad, verdict.bad + verdict.count, [](uint8_t bad) { return bad; }) - verdict.bad);
}

static const Registration<Cpu, FirstFault> registration;

}  // namespace ort_ops
