// Fills the pinned memory from which a GPU fetches a large batch.
#include "primitives/cpu/chunks.h"

// As memcpy, but past the cache, since the host never reads the target.
extern "C" __attribute__((visibility("default"))) void OrtOpsStreamingCopy(char* to, const char* from, size_t size) {
  ort_ops::cpu::write_bytes(from, size, to, /*streaming=*/true);
  ort_ops::cpu::finish_streaming();
}
