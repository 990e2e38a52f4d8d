// Sums within a chunk. The order of additions is spelled out, so it is the same for every vector width.
#pragma once

namespace ort_ops::cpu {

template <class A>
void add_into(A* __restrict sums, const A* __restrict values, int count) {
  for (int i = 0; i < count; ++i) sums[i] += values[i];
}

template <class A>
A add_up(const A* values, int count) {
  typedef A Vector __attribute__((vector_size(8 * sizeof(A)), aligned(alignof(A)), may_alias));
  const auto* vectors = reinterpret_cast<const Vector*>(values);
  A total = 0;
  if (count >= 8) {
    Vector even = vectors[0], odd = {};
    int i = 1;
    for (; i + 1 < count / 8; i += 2) {
      odd += vectors[i];
      even += vectors[i + 1];
    }
    if (i < count / 8) odd += vectors[i];
    even += odd;
    total = ((even[0] + even[4]) + (even[2] + even[6])) + ((even[1] + even[5]) + (even[3] + even[7]));
  }
  for (int i = count / 8 * 8; i < count; ++i) total += values[i];
  return total;
}

template <int kWidth, class A>
void add_up_narrow_rows(const A* __restrict values, int rows, A* __restrict sums) {
  for (int row = 0; row < rows; ++row) {
    A total = values[row * kWidth];
    for (int i = 1; i < kWidth; ++i) total += values[row * kWidth + i];
    sums[row] = total;
  }
}

// Sums each row of [rows, width]. The narrowest widths are vectorised across rows.
template <class A>
void add_up_rows(const A* values, int rows, int width, A* sums) {
  switch (width) {
    case 1:
      return add_up_narrow_rows<1>(values, rows, sums);
    case 2:
      return add_up_narrow_rows<2>(values, rows, sums);
    case 3:
      return add_up_narrow_rows<3>(values, rows, sums);
    case 4:
      return add_up_narrow_rows<4>(values, rows, sums);
    default:
      for (int row = 0; row < rows; ++row) sums[row] = add_up(values + row * width, width);
  }
}

// Sums the rows of [rows, width] into the first, by halving.
template <class A>
void add_up_columns(A* values, int rows, int width) {
  while (rows > 1) {
    const int half = rows / 2;
    rows -= half;
    add_into(values, values + rows * width, half * width);
  }
}

}  // namespace ort_ops::cpu
