// Enough of CUDA to run a generated kernel on the host. A block's threads take turns, and change at each barrier.
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) alignas(bytes)

using std::cos, std::erf, std::floor, std::log, std::pow, std::rint, std::sin, std::sqrt, std::tanh;

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler;
static std::vector<ucontext_t> contexts;
static std::function<void()> thread_body;

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
#define __expf expf
inline float quick_reciprocal(float x) { return 1 / x; }
inline float from_half(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short to_half(float x) { return same_bits<unsigned short>(_Float16(x)); }
inline void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  static T offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

inline void run_block(unsigned threads) {
  static std::vector<char> stacks(1024 << 16);
  static unsigned running;
  contexts.resize(running = threads);
  for (unsigned thread = 0; thread < threads; ++thread) {
    getcontext(&contexts[thread]);
    contexts[thread].uc_stack = {&stacks[thread << 16], 0, 1 << 16}, contexts[thread].uc_link = &scheduler;
    makecontext(&contexts[thread], [] { thread_body(), --running; }, 0);
  }
  while (running) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) swapcontext(&scheduler, &contexts[threadIdx.x]);
  }
}

template <class... Parameters, size_t... kPlaces>
void call(void (*kernel)(Parameters...), void** parameters, std::index_sequence<kPlaces...>) {
  kernel(*static_cast<Parameters*>(parameters[kPlaces])...);
}

template <class... Parameters>
void emulate(void (*kernel)(Parameters...), bool has_barriers, int64_t blocks, unsigned threads, void** parameters) {
  thread_body = [=] { call(kernel, parameters, std::index_sequence_for<Parameters...>()); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (has_barriers) run_block(threads);
    for (threadIdx.x = 0; !has_barriers && threadIdx.x < threads; ++threadIdx.x) thread_body();
  }
}
