// The one file that is compiled with multiplications and additions fused (see CMakeLists.txt).
#include "primitives/cpu/gemm_tiles.h"

#include "primitives/cpu/isa.h"

namespace ort_ops::cpu {
namespace {

// A tile of up to kTileRows rows and kMostVectors vectors of kBytes each.
template <class A, int kBytes, int kMostVectors>
struct Registers {
  typedef A Vector __attribute__((vector_size(kBytes), aligned(alignof(A)), may_alias));
  static constexpr int kLanes = kBytes / sizeof(A), kWidth = kLanes * kMostVectors;

  static const Vector* vectors(const A* values) { return reinterpret_cast<const Vector*>(values); }

  template <int kRows, int kVectors>
  static void multiply(const Tile<A>& tile, const Product<A> out) {
    Vector sums[kRows][kVectors] = {};
    const A* rows[kRows];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      rows[i] = tile.left + lesser(i, tile.rows - 1) * tile.row_step;
#pragma GCC unroll 8
      for (int j = 0; j < kVectors * kLanes; j += 64 / sizeof(A)) __builtin_prefetch(out.data + i * out.stride + j, 1);
    }
    const A* right = tile.right;
    const int64_t step = tile.depth_step, end = tile.depth * step;
    const auto add_terms = [&](int64_t k) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) sums[i][j] += rows[i][k] * vectors(right)[j];
      }
      right += kWidth;
    };
    constexpr int kTermsPerRun = kBlockDepth<A> / kAheadRuns;
    int64_t k = 0;
    for (int run = 0; run < tile.depth / kTermsPerRun; ++run) {
      for (const Ahead& ahead : tile.ahead) {
        const uintptr_t start = ahead.address + run * ahead.step;
        for (int byte = 0; byte < kAheadBytes; byte += 64)
          __builtin_prefetch(reinterpret_cast<void*>(start + byte), 0, 2);
      }
#pragma GCC unroll 2
      for (int term = 0; term < kTermsPerRun; ++term, k += step) add_terms(k);
    }
    for (; k != end; k += step) add_terms(k);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        Vector sum = sums[i][j];
        if (out.bias) sum += vectors(out.bias)[j];
        if (out.addend) sum += vectors(out.addend + i * out.stride)[j];
        reinterpret_cast<Vector*>(out.data + i * out.stride)[j] = sum;
      }
    }
  }

  // Rounds the tile up to a size that has code of its own, and goes through a buffer if that is larger.
  static void run(const Tile<A>& tile) {
    const int rows = tile.rows + tile.rows % 2;
    const bool is_narrow = tile.columns <= kWidth / 2;
    const bool fits = rows == tile.rows && tile.columns == (is_narrow ? kWidth / 2 : kWidth);
    alignas(64) A buffer[kTileRows * kWidth];
    const Product<A> target = fits ? tile.out : Product<A>{buffer, kWidth};
    is_narrow ? multiply_rows<kMostVectors / 2>(rows, tile, target) : multiply_rows<kMostVectors>(rows, tile, target);
    if (fits) return;
    const Product<A> out = tile.out;
    for (int i = 0; i < tile.rows; ++i) {
      for (int j = 0; j < tile.columns; ++j) {
        A sum = buffer[i * kWidth + j];
        if (out.bias) sum += out.bias[j];
        if (out.addend) sum += out.addend[i * out.stride + j];
        out.data[i * out.stride + j] = sum;
      }
    }
  }

  template <int kVectors>
  static void multiply_rows(int rows, const Tile<A>& tile, const Product<A>& out) {
    if (rows == 6) return multiply<6, kVectors>(tile, out);
    rows == 4 ? multiply<4, kVectors>(tile, out) : multiply<2, kVectors>(tile, out);
  }
};

template <class Set, class A>
__attribute__((flatten)) void with_baseline(const Tile<A>& tile) {
  Set::run(tile);
}

#ifdef __x86_64__
template <class Set, class A>
__attribute__((target("avx2,fma"), flatten)) void with_fma(const Tile<A>& tile) {
  Set::run(tile);
}

template <class Set, class A>
__attribute__((target("avx512f,fma"), flatten)) void with_avx512(const Tile<A>& tile) {
  Set::run(tile);
}
#endif

}  // namespace

template <class A>
TileKernel<A> tile_kernel() {
#ifdef __x86_64__
  using Avx512 = Registers<A, 64, 4>;
  using Avx2 = Registers<A, 32, 2>;
  if (kUseAvx512) return {Avx512::kWidth, with_avx512<Avx512, A>};
  if (kUseFma) return {Avx2::kWidth, with_fma<Avx2, A>};
#endif
  using Baseline = Registers<A, 16, 2>;
  return {Baseline::kWidth, with_baseline<Baseline, A>};
}

template TileKernel<float> tile_kernel();
template TileKernel<double> tile_kernel();

}  // namespace ort_ops::cpu
