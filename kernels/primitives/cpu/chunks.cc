#include "primitives/cpu/chunks.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "primitives/cpu/isa.h"

namespace ort_ops::cpu {
namespace {

#ifdef __x86_64__
// Compilers do not vectorise float16 conversion by themselves.
ORT_OPS_AVX2 void widen_with_f16c(const Float16* from, int count, float* to) {
  int i = 0;
#pragma GCC unroll 4
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  for (; i < count; ++i) to[i] = _cvtsh_ss(from[i].bits);
}

ORT_OPS_AVX2 void narrow_with_f16c(const float* from, int count, Float16* to) {
  int i = 0;
#pragma GCC unroll 4
  for (; i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  for (; i < count; ++i) to[i].bits = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}

ORT_OPS_AVX2 void stream_lines_with_avx2(const char* from, size_t lines, char* to) {
  const auto* source = reinterpret_cast<const __m256i*>(from);
  auto* target = reinterpret_cast<__m256i*>(to);
#pragma GCC unroll 4
  for (size_t i = 0; i < 2 * lines; ++i) _mm256_stream_si256(target + i, _mm256_loadu_si256(source + i));
}
#endif

template <class T>
void narrow_chunk(const float* from, int count, T* to) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, Float16>) {
    if (kUseAvx2) return narrow_with_f16c(from, count, to);
  }
#endif
  vectorized([=] {
    for (int i = 0; i < count; ++i) to[i].bits = narrow<T>(from[i]).bits;
  });
}

template <int kRun, class A>
void repeat_few_times(const A* __restrict values, int runs, A* __restrict to) {
  for (int i = 0; i < runs; ++i) {
    for (int k = 0; k < kRun; ++k) to[i * kRun + k] = values[i];
  }
}

// Writes `count` values: the first of `values` `first_run` times, and each later one `run` times.
template <class A>
void repeat_each(const A* values, int64_t first_run, int64_t run, int count, A* to) {
  vectorized([=] {
    if (run <= 4) {
      for (int i = 0; i < 4; ++i) to[i] = values[0];
      const int rest = greater(count - first_run, 0);
      if (run == 2) repeat_few_times<2>(values + 1, ceil_div(rest, 2), to + first_run);
      if (run == 3) repeat_few_times<3>(values + 1, ceil_div(rest, 3), to + first_run);
      if (run == 4) repeat_few_times<4>(values + 1, ceil_div(rest, 4), to + first_run);
      return;
    }
    const A* next = values;
    for (int64_t begin = 0, end = first_run; begin < count; begin = end, end += run) {
      const A value = *next++;
      const int64_t stop = lesser(end, count);
      // Whole vectors; the next run overwrites the excess.
      for (int64_t i = begin; i < stop; i += 8) {
        for (int lane = 0; lane < 8; ++lane) to[i + lane] = value;
      }
    }
  });
}

// Writes `count` values from `position` on, within one [n, post] row of a broadcast.
template <class T>
void expand_row(const T* row, int64_t post, int64_t position, int count, Wide<T>* to) {
  if (post == 1) return widen_chunk(row + position, count, to);
  const int64_t first = position / post, last = (position + count - 1) / post;
  Chunk<Wide<T>> chunk;
  const Wide<T>* values = read(Dense<T>{row}, first, static_cast<int>(last - first + 1), chunk);
  repeat_each(values, (first + 1) * post - position, post, count, to);
}

}  // namespace

template <class A, class T>
void widen_chunk(const T* from, int count, A* to) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, Float16>) {
    if (kUseAvx2) return widen_with_f16c(from, count, to);
  }
#endif
  vectorized([=] {
    for (int i = 0; i < count; ++i) to[i] = widen(from[i]);
  });
}

template <class T>
const Wide<T>* read_broadcast(const Broadcast<T>& operand, int64_t begin, int count, Chunk<Wide<T>>& chunk) {
  Wide<T>* buffer = chunk.values;
  const Layout& layout = operand.layout;
  const int64_t period = layout.n * layout.post, slab = layout.pre * period;
  for (int done = 0; done < count;) {
    const T* row = operand.data + (begin + done) / slab * layout.n;
    const int64_t position = (begin + done) % period;
    const int in_slab = static_cast<int>(lesser(count - done, slab - (begin + done) % slab));
    const int head = static_cast<int>(lesser(in_slab, period - position));
    if (layout.post == 1 && head == count) {
      return read(Dense<T>{row}, position, count, chunk);
    }
    expand_row(row, layout.post, position, head, buffer + done);
    if (head < in_slab) {
      expand_row(row, layout.post, 0, static_cast<int>(lesser(in_slab - head, period)), buffer + done + head);
      repeat_period(buffer + done + head, period, in_slab - head);
    }
    done += in_slab;
  }
  return buffer;
}

void write_bytes(const void* from, size_t bytes, void* to, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  if (streaming && kUseAvx2 && bytes >= 4 * kLine) {
    const auto* source = static_cast<const char*>(from);
    auto* target = static_cast<char*>(to);
    const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine, tail = (bytes - head) % kLine;
    if (head) memcpy(target, source, head);
    stream_lines_with_avx2(source + head, (bytes - head) / kLine, target + head);
    if (tail) memcpy(target + bytes - tail, source + bytes - tail, tail);
    return;
  }
#endif
  memcpy(to, from, bytes);
}

template <class T>
void write(const Wide<T>* from, int count, T* to, bool streaming) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    write_bytes(from, count * sizeof(T), to, streaming);
  } else if (streaming) {
    Chunk<T> rounded;
    narrow_chunk(from, count, rounded.values);
    write_bytes(rounded.values, count * sizeof(T), to, streaming);
  } else {
    narrow_chunk(from, count, to);
  }
}

void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

#define INSTANTIATE(T)                                                                        \
  template void widen_chunk(const T*, int, Wide<T>*);                                         \
  template const Wide<T>* read_broadcast(const Broadcast<T>&, int64_t, int, Chunk<Wide<T>>&); \
  template void write(const Wide<T>*, int, T*, bool);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)
template void widen_chunk(const int64_t*, int, float*);
template void widen_chunk(const int64_t*, int, double*);

}  // namespace ort_ops::cpu
