// Chooses vector instructions at run time. Only functions marked here use more than the baseline, so no shared inline
// function can end up with instructions that the processor lacks. FMA is left out, so all choices give the same bits,
// except in matrix products (gemm.h).
#pragma once

#ifdef __x86_64__
#define ORT_OPS_AVX2 __attribute__((target("avx2,f16c")))
#define ORT_OPS_AVX512 __attribute__((target("avx512f,f16c,prefer-vector-width=512")))
#else
#define ORT_OPS_AVX2
#define ORT_OPS_AVX512
#endif

namespace ort_ops::cpu {

// Whether the processor has AVX2 and F16C, and ORT_OPS_CPU_ISA is not "baseline".
extern const bool kUseAvx2;
// Each implies the one before, and ORT_OPS_CPU_ISA "avx2" turns the last off.
extern const bool kUseFma, kUseAvx512;

template <class Loop>
ORT_OPS_AVX2 __attribute__((flatten, noinline)) void run_with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
ORT_OPS_AVX512 __attribute__((flatten, noinline)) void run_with_avx512(const Loop& loop) {
  loop();
}

template <class Loop>
__attribute__((flatten, noinline)) void run_with_baseline(const Loop& loop) {
  loop();
}

// Runs `loop`, which is compiled once for each instruction set together with all the inline code that it calls.
template <class Loop>
void vectorized(const Loop& loop) {
  kUseAvx2 ? run_with_avx2(loop) : run_with_baseline(loop);
}

// With AVX-512 too, for loops that work in the cache.
template <class Loop>
void widely_vectorized(const Loop& loop) {
  kUseAvx512 ? run_with_avx512(loop) : vectorized(loop);
}

}  // namespace ort_ops::cpu
