// Fills the pinned memory from which a GPU fetches a large batch.
#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

// As memcpy, but past the cache: the host never reads the target, and an ordinary store would first fetch its line.
extern "C" __attribute__((visibility("default"))) void OrtOpsStreamingCopy(char* to, const char* from, size_t size) {
  size_t done = 0;
#if defined(__SSE2__)
  constexpr size_t kLine = 64;
  done = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; done + kLine <= size; done += kLine) {
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), part);
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, size - done);
}
