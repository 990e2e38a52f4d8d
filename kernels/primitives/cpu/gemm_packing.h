// Copies blocks of a product's factors into the order in which tiles read them.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "primitives/cpu/chunks.h"
#include "primitives/cpu/gemm_tiles.h"
#include "primitives/cpu/isa.h"

namespace ort_ops::cpu {

constexpr int kBlockColumns = 256, kBlockRows = 8 * kTileRows;

// `count` values of a stored row, from `first` on: in place, or widened into `buffer`.
template <class A>
const A* stored_row(const Factor<A>& factor, int64_t row, int64_t first, int count, A* buffer) {
  const int64_t start = row * factor.stride + first;
  if constexpr (std::is_same_v<A, float>) {
    if (factor.type == ElementType::kFloat16) {
      widen_chunk(static_cast<const Float16*>(factor.data) + start, count, buffer);
      return buffer;
    }
    if (factor.type == ElementType::kBFloat16) {
      widen_chunk(static_cast<const BFloat16*>(factor.data) + start, count, buffer);
      return buffer;
    }
  }
  return static_cast<const A*>(factor.data) + start;
}

// The hardware does not foresee short runs that lie far apart.
template <class A>
void prefetch_row(const Factor<A>& factor, int64_t row, int64_t first, int count) {
  if (factor.type != kElementType<A>) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(factor.data) + (row * factor.stride + first) * sizeof(A);
  for (size_t byte = 0; byte < count * sizeof(A) + 63; byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
  }
}

// Left to memcpy, compilers would move 16 bytes at a time.
template <int kCount, class A>
void copy_run(const A* from, A* to) {
  typedef A Vector __attribute__((vector_size(32), aligned(alignof(A)), may_alias));
  constexpr int kLanes = sizeof(Vector) / sizeof(A), kWhole = kCount / kLanes * kLanes;
  for (int i = 0; i < kWhole; i += kLanes)
    *reinterpret_cast<Vector*>(to + i) = *reinterpret_cast<const Vector*>(from + i);
  memcpy(to + kWhole, from + kWhole, (kCount - kWhole) * sizeof(A));
}

// Cuts `depth` stored rows into panels [depth, kWidth].
template <int kWidth, class A>
void pack_along(const Factor<A> factor, int64_t first_row, int depth, int64_t first, int count, A* panels) {
  constexpr int kRowsAhead = 8;
  vectorized([=] {
    A buffer[kBlockColumns];
    const int64_t whole = count / kWidth * kWidth, step = depth;
    for (int k = 0; k < step; ++k) {
      prefetch_row(factor, first_row + k + kRowsAhead, first, count);
      const A* row = stored_row(factor, first_row + k, first, count, buffer);
      A* to = panels + k * kWidth;
      for (int64_t i = 0; i < whole; i += kWidth) copy_run<kWidth>(row + i, to + i * step);
      if (whole == count) continue;
      for (int j = 0; j < kWidth; ++j) to[whole * step + j] = whole + j < count ? row[whole + j] : 0;
    }
  });
}

#ifdef __x86_64__
// Returns how many of the `depth` values it has done.
ORT_OPS_AVX2 inline int interleave_with_avx2(const float* const* rows, int depth, int width, float* to) {
  int k = 0;
  for (; k + 4 <= depth; k += 4) {
    __m256 pairs[4];
    for (int i = 0; i < 4; ++i) {
      pairs[i] =
          _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(rows[i] + k)), _mm_loadu_ps(rows[i + 4] + k), 1);
    }
    const __m256 low01 = _mm256_unpacklo_ps(pairs[0], pairs[1]), high01 = _mm256_unpackhi_ps(pairs[0], pairs[1]);
    const __m256 low23 = _mm256_unpacklo_ps(pairs[2], pairs[3]), high23 = _mm256_unpackhi_ps(pairs[2], pairs[3]);
    _mm256_storeu_ps(to + k * width, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_storeu_ps(to + (k + 1) * width, _mm256_shuffle_ps(low01, low23, 0xEE));
    _mm256_storeu_ps(to + (k + 2) * width, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_storeu_ps(to + (k + 3) * width, _mm256_shuffle_ps(high01, high23, 0xEE));
  }
  return k;
}
#endif

// Turns `count` stored rows into the columns of panels [depth, width].
template <class A>
void pack_across(const Factor<A>& factor, int64_t first_row, int count, int64_t first, int depth, int width,
                 A* panels) {
  constexpr int kMostRows = 8;
  static const A kZeros[kBlockDepth<A>] = {};
  A buffers[kMostRows][kBlockDepth<A>];
  const int group = lesser(kMostRows, width);
  for (int column = 0; column < ceil_div(count, width) * width; column += group) {
    const A* rows[kMostRows];
    for (int i = 0; i < group; ++i) {
      rows[i] = column + i < count ? stored_row(factor, first_row + column + i, first, depth, buffers[i]) : kZeros;
    }
    A* to = panels + column / width * width * depth + column % width;
    int k = 0;
#ifdef __x86_64__
    if constexpr (std::is_same_v<A, float>) {
      if (kUseAvx2) k = interleave_with_avx2(rows, depth, width, to);
    }
#endif
    for (; k < depth; ++k) {
      for (int i = 0; i < group; ++i) to[k * width + i] = rows[i][k];
    }
  }
}

template <class A>
void pack_right(const Factor<A>& right, int64_t k, int depth, int64_t column, int columns, int width, A* panels) {
  if (right.transposed) return pack_across(right, column, columns, k, depth, width, panels);
  constexpr int kLine = 64 / sizeof(A);
  const auto pack = width == 4 * kLine ? pack_along<4 * kLine, A>
                    : width == kLine   ? pack_along<kLine, A>
                                       : pack_along<kLine / 2, A>;
  pack(right, k, depth, column, columns, panels);
}

// Up to kBlockRows rows of the left factor, as tiles read them.
template <class A>
struct LeftBlock {
  const A* data;
  int64_t row_step, depth_step, tile_step;
};

template <class A>
LeftBlock<A> left_block(const Factor<A>& left, int64_t row, int rows, int64_t k, int depth, A* buffer) {
  if (left.transposed) {
    pack_along<kTileRows>(left, k, depth, row, rows, buffer);
    return {buffer, 1, kTileRows, depth * kTileRows};
  }
  if (left.type == kElementType<A>) {
    return {stored_row(left, row, k, depth, buffer), left.stride, 1, kTileRows * left.stride};
  }
  for (int i = 0; i < rows; ++i) stored_row(left, row + i, k, depth, buffer + i * depth);
  return {buffer, depth, 1, kTileRows * depth};
}

}  // namespace ort_ops::cpu
