// Dropout's masks: a polynomial of high degree modulo the prime 2^31 - 1, at each element's flat position.
#pragma once

#include "plugin/node.h"
#include "primitives/integers.h"

namespace ort_ops {

constexpr uint32_t kDropoutPrime = 0x7FFFFFFF;

// The residue of a number below twice the prime.
ORT_OPS_HOST_DEVICE uint32_t wrapped(uint32_t x) { return lesser(x, x - kDropoutPrime); }

// The residue of a number below the prime's square.
ORT_OPS_HOST_DEVICE uint32_t residue(uint64_t x) {
  return wrapped((static_cast<uint32_t>(x) & kDropoutPrime) + static_cast<uint32_t>(x >> 31));
}

struct Scrambler {
  static constexpr int kKeys = 4;
  static constexpr uint32_t kKeyLimit = 1 << 29;

  uint32_t keys[kKeys];

  // `x` is below twice the prime.
  ORT_OPS_HOST_DEVICE uint32_t operator()(uint32_t x) const {
    x = wrapped(wrapped(x) + keys[0]);
    for (int k = 1; k < kKeys; ++k) x = residue(uint64_t{x} * x + keys[k]);
    return x;
  }
};

// The attribute `keys`, from which each step's keys follow.
struct DropoutSeed {
  Scrambler of_key[Scrambler::kKeys];

  // The step's upper 32 bits are added to every position.
  ORT_OPS_HOST_DEVICE Scrambler at_step(int64_t step) const {
    Scrambler scrambler{};
    const uint32_t place = residue(static_cast<uint32_t>(step)), shift = residue(static_cast<uint64_t>(step) >> 32);
    for (int k = 0; k < Scrambler::kKeys; ++k) scrambler.keys[k] = of_key[k](place) % Scrambler::kKeyLimit;
    scrambler.keys[0] = wrapped(scrambler.keys[0] + shift);
    return scrambler;
  }
};

// Reads the attribute `keys`.
inline DropoutSeed dropout_seed(const Attributes& attributes) {
  constexpr size_t kCount = Scrambler::kKeys * Scrambler::kKeys;
  const std::vector<int64_t> keys = attributes.integers("keys", std::vector<int64_t>(kCount));
  DropoutSeed seed{};
  for (size_t i = 0; i < kCount; ++i) {
    if (keys.size() != kCount || keys[i] < 0 || keys[i] >= Scrambler::kKeyLimit) {
      fail("keys must be 16 integers from 0 to 2^29 - 1.");
    }
    seed.of_key[i % Scrambler::kKeys].keys[i / Scrambler::kKeys] = keys[i];
  }
  return seed;
}

// One step's mask.
template <class A>
struct DropoutMask {
  Scrambler scrambler;
  uint32_t threshold;
  A scale;

  ORT_OPS_HOST_DEVICE static DropoutMask at_step(const DropoutSeed& seed, int64_t step, double ratio) {
    if (!(ratio < 1)) return {{}, kDropoutPrime, 0};
    return {seed.at_step(step), static_cast<uint32_t>(greater(ratio, 0.0) * kDropoutPrime),
            static_cast<A>(1 / (1 - ratio))};
  }

  // What multiplies the element at flat position p + offset, where `base` is residue(p) and the offset is small.
  ORT_OPS_HOST_DEVICE A factor(uint32_t base, uint32_t offset) const {
    return scrambler(base + offset) >= threshold ? scale : 0;
  }
};

}  // namespace ort_ops
