// A block of the right factor is packed into panels that stay in the second-level cache, and the left factor's rows
// pass over it. The left factor is read in place unless it is transposed or of a half type.
#include "common/cpu/gemm.h"

#include <algorithm>
#include <thread>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/cpu/chunks.h"
#include "common/cpu/gemm_tiles.h"
#include "common/cpu/isa.h"

namespace ort_ops::cpu {
namespace {

// Terms summed in registers at a time. It fixes the order of additions, so it is the same on every processor.
template <class A>
constexpr int kBlockDepth = 1024 / sizeof(A);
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
ORT_OPS_AVX2 int interleave_with_avx2(const float* const* rows, int depth, int width, float* to) {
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

template <class A>
Product<A> starting_at(const Product<A>& out, int64_t row, int64_t column) {
  const int64_t offset = row * out.stride + column;
  return {out.data + offset, out.stride, out.addend ? out.addend + offset : nullptr,
          out.bias ? out.bias + column : nullptr};
}

struct Range {
  int64_t begin, end;
};

template <class A>
void multiply_part(Range rows, Range columns, int64_t depth, const Factor<A>& left, const Factor<A>& right,
                   Product<A> out) {
  alignas(64) A panels[kBlockDepth<A> * kBlockColumns], buffer[kBlockDepth<A> * kBlockRows];
  const TileKernel<A> kernel = tile_kernel<A>();
  // With no depth, one pass still writes the bias and the addend.
  for (int64_t k = 0; k < greater(depth, 1); k += kBlockDepth<A>, out = {out.data, out.stride, out.data}) {
    const int terms = lesser(kBlockDepth<A>, depth - k);
    for (int64_t column = columns.begin; column < columns.end; column += kBlockColumns) {
      const int width = lesser(kBlockColumns, columns.end - column);
      pack_right(right, k, terms, column, width, kernel.width, panels);
      for (int64_t row = rows.begin; row < rows.end; row += kBlockRows) {
        const int height = lesser(kBlockRows, rows.end - row);
        const LeftBlock<A> block = left_block(left, row, height, k, terms, buffer);
        for (int i = 0; i < height; i += kTileRows) {
          for (int j = 0; j < width; j += kernel.width) {
            kernel.multiply({lesser(kTileRows, height - i), lesser(kernel.width, width - j), terms,
                             block.data + i / kTileRows * block.tile_step, block.row_step, block.depth_step,
                             panels + j * terms, starting_at(out, row + i, column + j)});
          }
        }
      }
    }
  }
}

// The rows and columns of each task. Larger tasks pack less, and more tasks share the work out better.
ProductSize task_size(ProductSize size) {
  constexpr int64_t kFewestTerms = 1 << 19, kMostRows = 1024, kFewestColumns = 64;
  static const int64_t enough_tasks = 4 * std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 16);
  int64_t bands = ceil_div(size.rows, kMostRows), columns = kBlockColumns;
  const auto rows = [&] { return ceil_div(size.rows, bands * kTileRows) * kTileRows; };
  while (bands * ceil_div(size.columns, columns) < enough_tasks &&
         rows() * lesser(columns, size.columns) * size.depth >= 2 * kFewestTerms) {
    if (columns > kFewestColumns && 4 * columns >= rows()) {
      columns /= 2;
    } else if (rows() > 4 * kTileRows) {
      bands *= 2;
    } else {
      break;
    }
  }
  return {rows(), columns, size.depth};
}

}  // namespace

template <class A>
void gemm(ProductSize size, Factor<A> left, Factor<A> right, Product<A> out) {
  multiply_part({0, size.rows}, {0, size.columns}, size.depth, left, right, out);
}

template <class A>
void gemm(Cpu& call, ProductSize size, Factor<A> left, Factor<A> right, Product<A> out) {
  if (size.rows == 0 || size.columns == 0) return;
  const ProductSize task = task_size(size);
  const int64_t strips = ceil_div(size.columns, task.columns), tasks = strips * ceil_div(size.rows, task.rows);
  const int64_t task_terms = task.rows * lesser(task.columns, size.columns) * greater(size.depth, 1);
  call.parallel_for(tasks, ceil_div(task_terms, 8), [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t row = index / strips * task.rows, column = index % strips * task.columns;
      multiply_part({row, lesser(row + task.rows, size.rows)}, {column, lesser(column + task.columns, size.columns)},
                    size.depth, left, right, out);
    }
  });
}

#define INSTANTIATE(A)                                               \
  template void gemm(ProductSize, Factor<A>, Factor<A>, Product<A>); \
  template void gemm(Cpu&, ProductSize, Factor<A>, Factor<A>, Product<A>);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace ort_ops::cpu
