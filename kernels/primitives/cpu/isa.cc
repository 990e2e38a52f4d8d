#include "primitives/cpu/isa.h"

#include <cstdlib>
#include <cstring>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ort_ops::cpu {
namespace {

bool has_avx2() {
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
#else
  return false;
#endif
}

bool requested(const char* name) {
  const char* choice = getenv("ORT_OPS_CPU_ISA");
  return choice && strcmp(choice, name) == 0;
}

}  // namespace

const bool kUseAvx2 = has_avx2() && !requested("baseline");
#ifdef __x86_64__
const bool kUseFma = kUseAvx2 && __builtin_cpu_supports("fma");
const bool kUseAvx512 = kUseFma && __builtin_cpu_supports("avx512f") && !requested("avx2");
#else
const bool kUseFma = false, kUseAvx512 = false;
#endif

}  // namespace ort_ops::cpu
