// Blocks of ragged rows as dense matrices of wide values, so that one loop serves float32 and both half types.
#pragma once

#include <algorithm>

#include "primitives/cpu/add.h"
#include "primitives/cpu/chunks.h"

namespace ort_ops::cpu::ragged {

constexpr int kSlabWidth = 256;

// A block stays in the second-level cache.
template <class A>
constexpr int kBlockSize = (128 << 10) / sizeof(A);

struct Block {
  int64_t row, column;
  int rows, columns;

  int size() const { return rows * columns; }

  // Calls `visit(place in the tensor, place in the block, count)` for each stretch of at most a chunk.
  template <class Visit>
  void for_stretches(int64_t width, Visit visit) const {
    const bool is_dense = columns == width;
    for (int done = 0, line = 0; done < size(); done += is_dense ? kChunkSize : columns, ++line) {
      visit(row * width + column + (is_dense ? done : line * width), done,
            is_dense ? lesser(kChunkSize, size() - done) : columns);
    }
  }
};

template <class A>
struct BlockReader {
  const void* data;
  int64_t width;
  const A* (*load)(const void* data, int64_t width, const Block& block, A* buffer);

  // Either in place or in `buffer`.
  const A* operator()(const Block& block, A* buffer) const { return load(data, width, block, buffer); }
};

template <class T>
BlockReader<Wide<T>> reader_of(const T* data, int64_t width) {
  return {data, width, [](const void* erased, int64_t width, const Block& block, Wide<T>* buffer) -> const Wide<T>* {
            const T* data = static_cast<const T*>(erased);
            if constexpr (std::is_same_v<T, Wide<T>>) {
              if (block.columns == width) return data + block.row * width;
            }
            block.for_stretches(width, [&](int64_t place, int slot, int count) {
              if constexpr (std::is_same_v<T, Wide<T>>) {
                std::copy_n(data + place, count, buffer + slot);
              } else {
                prefetch_after(data + place, count);
                widen_chunk(data + place, count, buffer + slot);
              }
            });
            return buffer;
          }};
}

template <class A>
struct BlockWriter {
  void* data;
  int64_t width;
  bool streaming;
  void (*store)(const BlockWriter& writer, const Block& block, const A* values);

  void operator()(const Block& block, const A* values) const { store(*this, block, values); }
};

template <class T>
BlockWriter<Wide<T>> writer_of(T* data, int64_t rows, int64_t width) {
  return {data, width, should_stream<T>(rows * width) && width <= kSlabWidth,
          [](const BlockWriter<Wide<T>>& writer, const Block& block, const Wide<T>* values) {
            block.for_stretches(writer.width, [&](int64_t place, int slot, int count) {
              write(values + slot, count, static_cast<T*>(writer.data) + place, writer.streaming);
            });
          }};
}

// Calls `visit(place, column)` for each element of a matrix, in loops that vectorise.
template <class Visit>
void for_elements(int rows, int columns, Visit visit) {
  if (columns == 1) {
#pragma GCC ivdep
    for (int row = 0; row < rows; ++row) visit(row, 0);
    return;
  }
  for (int row = 0; row < rows; ++row) {
#pragma GCC ivdep
    for (int column = 0; column < columns; ++column) visit(row * columns + column, column);
  }
}

// Folds each column of a matrix with `merge(so_far, value)`. Few steps follow each other, so sums stay accurate.
template <class A, class Merge>
void fold_columns(const A* __restrict values, int rows, int columns, A start, A* __restrict results, Merge merge) {
  constexpr int kLanes = 8, kSteps = 64;
  const int step_rows = columns == 1 ? kLanes * kSteps : kSteps;
  const auto fold_some = [&](const A* __restrict some, int count, A* __restrict into) {
    if (columns > 1) {
      for (int column = 0; column < columns; ++column) into[column] = some[column];
      prefetch_after(some, columns);
      for (int row = 1; row < count; ++row) {
        prefetch_after(some + row * columns, columns);
        for (int column = 0; column < columns; ++column)
          into[column] = merge(into[column], some[row * columns + column]);
      }
      return;
    }
    A total = start;
    if (count >= kLanes) {
      A lanes[kLanes];
      std::copy_n(some, kLanes, lanes);
      for (int row = kLanes; row + kLanes <= count; row += kLanes) {
#pragma GCC unroll 1
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = merge(lanes[lane], some[row + lane]);
      }
      for (int lane = 0; lane < kLanes / 2; ++lane) lanes[lane] = merge(lanes[lane], lanes[lane + kLanes / 2]);
      total = merge(merge(lanes[0], lanes[2]), merge(lanes[1], lanes[3]));
    }
    for (int row = count / kLanes * kLanes; row < count; ++row) total = merge(total, some[row]);
    *into = total;
  };
  if (rows == 0) return std::fill(results, results + columns, start);
  A partial[kSlabWidth];
  for (int row = 0; row < rows; row += step_rows) {
    fold_some(values + row * columns, lesser(step_rows, rows - row), row == 0 ? results : partial);
    for (int column = 0; row > 0 && column < columns; ++column)
      results[column] = merge(results[column], partial[column]);
  }
}

template <class A>
void sum_columns(const A* values, int rows, int columns, A* sums) {
  fold_columns(values, rows, columns, A(0), sums, [](A total, A value) { return total + value; });
}

}  // namespace ort_ops::cpu::ragged
