// A block of the right factor is packed into panels that stay in the second-level cache, and the left factor's rows
// pass over it. The left factor is read in place unless it is transposed or of a half type.
#include "primitives/cpu/gemm.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "primitives/cpu/gemm_packing.h"

namespace ort_ops::cpu {
namespace {

template <class A>
Product<A> starting_at(const Product<A>& out, int64_t row, int64_t column) {
  const int64_t offset = row * out.stride + column;
  return {out.data + offset, out.stride, out.addend ? out.addend + offset : nullptr,
          out.bias ? out.bias + column : nullptr};
}

struct Range {
  int64_t begin, end;
};

// Hands the next block of a factor out to tiles, to be fetched piece by piece. Waiting for it when it is needed would
// cost a good part of the time that its arithmetic takes.
class Upcoming {
 public:
  // The stored rows are those in `rows`, unless `swap`.
  template <class A>
  Upcoming(const Factor<A>& factor, Range rows, Range columns, bool swap) {
    if (swap) std::swap(rows, columns);
    const int64_t size = factor.type == kElementType<A> ? sizeof(A) : 2;
    step_ = factor.stride * size;
    start_ = reinterpret_cast<uintptr_t>(factor.data) + rows.begin * step_ + columns.begin * size;
    bytes_ = (columns.end - columns.begin) * size;
    rows_ = bytes_ > 0 ? rows.end - rows.begin : 0;
  }

  Ahead next(const void* cached) {
    if (rows_ <= 0) return {reinterpret_cast<uintptr_t>(cached), 0};
    const Ahead ahead{start_ + offset_, step_};
    if ((offset_ += kAheadBytes) >= bytes_) offset_ = 0, start_ += kAheadRuns * step_, rows_ -= kAheadRuns;
    return ahead;
  }

 private:
  uintptr_t start_;
  int64_t step_, bytes_, rows_, offset_ = 0;
};

Range block_at(int64_t begin, int64_t size, int64_t end) { return {begin, lesser(begin + size, end)}; }

template <class A>
void multiply_part(Range rows, Range columns, int64_t depth, const Factor<A>& left, const Factor<A>& right,
                   Product<A> out) {
  constexpr int kDepth = kBlockDepth<A>;
  alignas(64) A panels[kDepth * kBlockColumns], buffer[kDepth * kBlockRows];
  const TileKernel<A> kernel = tile_kernel<A>();
  // With no depth, one pass still writes the bias and the addend.
  for (int64_t k = 0; k < greater(depth, 1); k += kDepth, out = {out.data, out.stride, out.data}) {
    const int terms = lesser(kDepth, depth - k);
    for (int64_t column = columns.begin; column < columns.end; column += kBlockColumns) {
      const int width = lesser(kBlockColumns, columns.end - column);
      const bool is_last_strip = column + width == columns.end;
      const Range next_terms = block_at(is_last_strip ? k + kDepth : k, kDepth, depth);
      const Range next_columns = block_at(is_last_strip ? columns.begin : column + width, kBlockColumns, columns.end);
      Upcoming next_right(right, next_terms, next_columns, right.transposed);
      pack_right(right, k, terms, column, width, kernel.width, panels);
      for (int64_t row = rows.begin; row < rows.end; row += kBlockRows) {
        const int height = lesser(kBlockRows, rows.end - row);
        const bool is_last_band = row + height == rows.end;
        Upcoming next_left(left, block_at(is_last_band ? rows.begin : row + height, kBlockRows, rows.end),
                           is_last_band ? next_terms : Range{k, k + terms}, left.transposed);
        const LeftBlock<A> block = left_block(left, row, height, k, terms, buffer);
        for (int i = 0; i < height; i += kTileRows) {
          for (int j = 0; j < width; j += kernel.width) {
            kernel.multiply({lesser(kTileRows, height - i),
                             lesser(kernel.width, width - j),
                             terms,
                             block.data + i / kTileRows * block.tile_step,
                             block.row_step,
                             block.depth_step,
                             panels + j * terms,
                             starting_at(out, row + i, column + j),
                             {next_left.next(panels), next_right.next(panels)}});
          }
        }
      }
    }
  }
}

// The rows and columns of each task. ONNX Runtime does not tell how many threads it has, so the tasks are cut to share
// out evenly among all processors, and thus among half as many too. Larger tasks move less memory.
ProductSize task_size(ProductSize size, int column_unit, bool packs_left) {
  // In the time of one multiply-add: to fetch an element, to fetch and pack it, and to start a task.
  constexpr double kFetchCost = 8, kPackCost = 24, kTaskCost = 1 << 17;
  // A left factor that is read in place has mostly just been written, and another core's cache may be far away.
  constexpr double kShareCost = 100;
  const double share_cost = packs_left ? 0 : kShareCost;
  const double left_cost = packs_left ? kPackCost : kFetchCost;
  static const int processors = std::clamp<int>(std::thread::hardware_concurrency(), 1, 64);
  ProductSize best = size;
  double least_cost = INFINITY;
  for (int bands = 1; bands <= processors; ++bands) {
    const int64_t rows = ceil_div(size.rows, 2 * bands) * 2;
    const int64_t columns = ceil_div(size.columns, processors / bands * column_unit) * column_unit;
    const double cost =
        double(rows) * (columns + share_cost + left_cost * ceil_div(columns, kBlockColumns)) + kPackCost * columns;
    if (cost < least_cost) best = {rows, columns, size.depth}, least_cost = cost;
  }
  const auto is_small = [&] { return double(best.rows) * best.columns * size.depth < kTaskCost; };
  while (best.rows < size.rows && is_small()) best.rows *= 2;
  while (best.columns < size.columns && is_small()) best.columns *= 2;
  return best;
}

}  // namespace

template <class A>
void gemm(ProductSize size, Factor<A> left, Factor<A> right, Product<A> out) {
  multiply_part({0, size.rows}, {0, size.columns}, size.depth, left, right, out);
}

template <class A>
void gemm(Cpu& call, ProductSize size, Factor<A> left, Factor<A> right, Product<A> out) {
  const ProductSize task = task_size(size, tile_kernel<A>().width / 2, left.transposed);
  const int64_t bands = ceil_div(size.rows, task.rows), strips = ceil_div(size.columns, task.columns);
  call.parallel_for(bands * strips, Cpu::kTaskSize, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      // A thread tends to get neighbouring tasks, which should share their part of the right factor.
      const int64_t row = index % bands * task.rows, column = index / bands * task.columns;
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
