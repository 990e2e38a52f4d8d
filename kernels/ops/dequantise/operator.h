// Each device defines `dequantise(call, matrix, out)`, for a result that is not empty.
#pragma once

#include <cinttypes>

#include "plugin/call.h"
#include "primitives/integers.h"

namespace ort_ops {

// Field `index` of some bytes, lowest bits first.
ORT_OPS_HOST_DEVICE int field_of(const uint8_t* bytes, int64_t index, int bits) {
  return bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

// Each row has `blocks` blocks of `block_size` levels, of which the first `width` count.
template <class A>
struct QuantisedMatrix {
  int64_t rows, blocks, block_size, width;
  int bits;
  const uint8_t* levels;
  const A *scales, *zeros;
  const uint8_t* packed_zeros;

  ORT_OPS_HOST_DEVICE const uint8_t* levels_of(int64_t row, int64_t block) const {
    return levels + (row * blocks + block) * (block_size * bits / 8);
  }

  ORT_OPS_HOST_DEVICE A scale(int64_t row, int64_t block) const { return scales[row * blocks + block]; }

  ORT_OPS_HOST_DEVICE A zero(int64_t row, int64_t block) const {
    if (packed_zeros) return field_of(packed_zeros + row * ceil_div(blocks * bits, 8), block, bits);
    return zeros ? zeros[row * blocks + block] : 1 << (bits - 1);
  }
};

class Dequantise {
 public:
  explicit Dequantise(const Attributes& attributes)
      : bits_(attributes.integer("bits", 4)), width_(attributes.integer("width", 0)) {
    if (bits_ != 2 && bits_ != 4 && bits_ != 8) fail("bits is %" PRId64 ", but must be 2, 4 or 8.", bits_);
  }

  static Signature signature() {
    return {kInternalDomain,
            "Dequantise",
            {{"Like"},
             {"Levels", kUInt8},
             {"Scales", kWide},
             {"Zeros", kWide | kOptional},
             {"PackedZeros", kUInt8 | kOptional}},
            {{"Y"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor levels = call.input(1), scales = call.input(2), zeros = call.input(3), packed = call.input(4);
    levels.require_rank(3);
    const int64_t rows = levels.shape[0], blocks = levels.shape[1];
    const int64_t block_size = element_count({levels.shape[2], 8 / bits_}), room = element_count({blocks, block_size});
    if (width_ < 0 || width_ > room)
      fail("width is %" PRId64 ", but a row of Levels holds %" PRId64 " numbers.", width_, room);
    if (zeros && packed) fail("Zeros and PackedZeros cannot be combined.");
    scales.require_shape({rows, blocks}, "a block table");
    zeros.require_shape({rows, blocks}, "a block table");
    packed.require_shape({rows, ceil_div(blocks * bits_, 8)}, "a packed block table");
    T* out = call.template output<T>(0, {rows, width_});
    if (rows == 0 || width_ == 0) return;
    dequantise(call,
               QuantisedMatrix<A>{rows, blocks, block_size, width_, int(bits_), levels.data<uint8_t>(),
                                  scales.data<A>(), zeros.data<A>(), packed.data<uint8_t>()},
               out);
  }

 private:
  int64_t bits_, width_;
};

}  // namespace ort_ops
