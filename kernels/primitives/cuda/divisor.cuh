// Division by a multiplication and a shift, since GPUs have no instruction for it.
#pragma once

#include "primitives/integers.h"

namespace ort_ops::cuda {

// For dividends from 0 to the largest Int, which is int or int64_t.
template <class Int>
class Divisor {
  using Unsigned = std::make_unsigned_t<Int>;

 public:
  Divisor(int64_t divisor = 1) : value_(static_cast<Int>(divisor)), shift_(ceil_log2(divisor)) {
    const auto scale = static_cast<unsigned __int128>(1) << (8 * sizeof(Int) - 1 + shift_);
    multiplier_ = static_cast<Unsigned>((scale + divisor - 1) / divisor);
  }

  ORT_OPS_HOST_DEVICE Int value() const { return value_; }

  __device__ Int quotient(Int dividend) const {
    const Unsigned doubled = static_cast<Unsigned>(dividend) << 1;
    if constexpr (sizeof(Int) == 8) {
      return __umul64hi(multiplier_, doubled) >> shift_;
    } else {
      return __umulhi(multiplier_, doubled) >> shift_;
    }
  }

  // Divides `dividend` in place, and returns the remainder.
  __device__ Int split(Int& dividend) const {
    const Int whole = dividend;
    dividend = quotient(whole);
    return whole - dividend * value_;
  }

 private:
  Int value_;
  int shift_;
  Unsigned multiplier_;
};

}  // namespace ort_ops::cuda
