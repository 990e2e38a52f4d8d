// What every generated kernel starts with. It includes nothing, which keeps compiling quick.
typedef long long Long;
struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define EACH UNROLLED for (int j = 0; j < kVector; ++j)

#ifdef __CUDA_ARCH__
DEVICE float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

DEVICE unsigned to_bfloats(float high, float low) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7FC0u : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(high) << 16 | rounded(low);
#endif
}

template <class T>
DEVICE T widen(T x) {
  return x;
}
DEVICE float widen(Half x) { return from_half(x.bits); }
DEVICE float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <class T, class A>
DEVICE void put(T& place, A x) {
  place = T(x);
}
DEVICE void put(Half& place, float x) { place.bits = to_half(x); }
DEVICE void put(BFloat& place, float x) { place.bits = to_bfloats(0, x); }

template <class T, class A>
DEVICE A round_to(A x) {
  T held;
  put(held, x);
  return widen(held);
}
template <>
DEVICE float round_to<BFloat, float>(float x) {
  return __uint_as_float(to_bfloats(x, 0));
}

// Moves as words, since the compiler would take an array of halves one by one.
template <int kBytes>
struct __align__(kBytes < 16 ? kBytes : 16) Words {
  unsigned word[kBytes / 4];
};
template <>
struct Words<2> {
  unsigned short word[1];
};

template <class T, class A, int kCount>
DEVICE void load(A (&x)[kCount], const T* from) {
  const auto words = *reinterpret_cast<const Words<kCount * sizeof(T)>*>(from);
  T held[kCount];
  memcpy(held, &words, sizeof(held));
  UNROLLED for (int j = 0; j < kCount; ++j) x[j] = widen(held[j]);
}
template <int kCount>
DEVICE void load(float (&x)[kCount], const BFloat* from) {
  const auto words = *reinterpret_cast<const Words<kCount * 2>*>(from);
  UNROLLED for (int j = 0; j < kCount; ++j) {
    x[j] = __uint_as_float(j % 2 ? words.word[j / 2] & 0xFFFF0000 : words.word[j / 2] << 16);
  }
}

template <class T, class A, int kCount>
DEVICE void store(const A (&x)[kCount], T* to) {
  T held[kCount];
  UNROLLED for (int j = 0; j < kCount; ++j) put(held[j], x[j]);
  Words<sizeof(held)> words;
  memcpy(&words, held, sizeof(held));
  *reinterpret_cast<Words<sizeof(held)>*>(to) = words;
}
template <int kCount>
DEVICE void store(const float (&x)[kCount], BFloat* to) {
  Words<kCount * 2> words;
  UNROLLED for (int j = 0; j < kCount; j += 2) words.word[j / 2] = to_bfloats(x[j + 1], x[j]);
  *reinterpret_cast<Words<kCount * 2>*>(to) = words;
}

// For a dividend below 2^31, with the divisor's constants from the host.
DEVICE int quick_divide(int dividend, unsigned multiplier, int shift) {
  return (__umulhi(dividend, multiplier) + dividend) >> shift;
}

template <class A>
DEVICE A add(A a, A b) {
  return a + b;
}
template <class A>
DEVICE A maximum(A a, A b) {
  return a > b || a != a ? a : b;
}
template <class A>
DEVICE A minimum(A a, A b) {
  return a < b || a != a ? a : b;
}
DEVICE Long floor_mod(Long a, Long b) { return a % b + (a % b < 0 ? b : 0); }
DEVICE float quick_exp(float x) { return __expf(x); }
DEVICE double quick_exp(double x) { return exp(x); }
DEVICE float sigmoid(float x) { return quick_reciprocal(1 + __expf(-x)); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Given bell = exp(-x^2 / 2). The lower tail keeps its relative precision.
DEVICE float normal_distribution(float x, float bell) {
  const float t = quick_reciprocal(fmaf(0.28125f, fabsf(x), 1));
  float sum = fmaf(fmaf(fmaf(0.03357842f, t, -0.18366806f), t, 0.32188442f), t, -0.16512364f);
  sum = fmaf(fmaf(fmaf(fmaf(sum, t, 0.19014639f), t, 0.07480881f), t, 0.116432995f), t, 0.11194066f);
  const float tail = bell * t * sum;
  return x < 0 ? tail : 1 - tail;
}
DEVICE double normal_distribution(double x, double) { return 0.5 * erfc(x * -0.70710678118654752); }

// Folds the values of kLanes threads that are kApart apart, in a fixed order. All get the result, or with `for_all`
// false at least the first.
template <int kLanes, int kApart, int kThreads, class A, int kCount, class Fold>
DEVICE void fold_lanes(A (&x)[kCount], bool for_all, Fold fold) {
  constexpr int kSpan = kLanes * kApart;
  UNROLLED for (int distance = kApart; distance < (kSpan < 32 ? kSpan : 32); distance *= 2) {
    UNROLLED for (int j = 0; j < kCount; ++j) x[j] = fold(x[j], __shfl_xor_sync(~0u, x[j], distance));
  }
  if constexpr (kLanes > 1 && kSpan > 32) {
    __shared__ A of_warp[kThreads / 32][kCount][kApart];
    const int warp = threadIdx.x / 32, first = warp - warp % (kSpan / 32), row = threadIdx.x % kApart;
    if (threadIdx.x % 32 < kApart) {
      UNROLLED for (int j = 0; j < kCount; ++j) of_warp[warp][j][row] = x[j];
    }
    __syncthreads();
    if (for_all || warp == first) {
      UNROLLED for (int j = 0; j < kCount; ++j) {
        x[j] = of_warp[first][j][row];
        UNROLLED for (int next = 1; next < kSpan / 32; ++next) x[j] = fold(x[j], of_warp[first + next][j][row]);
      }
    }
    __syncthreads();
  }
}
