#include "ops/region/moves.h"

#include <algorithm>

#include "ops/region/arithmetic.h"
#include "ops/region/functions.h"
#include "primitives/cpu/isa.h"
#include "primitives/integers.h"

namespace ort_ops::region {
namespace {

constexpr int kPartialTotals = 32;  // of a row; it fixes the order of additions

template <class T, class Loop>
void run(const Loop& loop) {
  if constexpr (std::is_same_v<T, float>) return cpu::widely_vectorized(loop);
  loop();
}

Places as_one_row_if_dense(Places places) {
  return places.is_dense() ? Places{1, places.rows * places.columns, places.first, 0, 1, nullptr} : places;
}

template <class A, class T>
const A* load_as(const T* data, int64_t count, const Places places, A* space) {
  const int columns = places.columns;
  const int64_t step = places.column_step;
  const int64_t least = -places.least_offset(), limit = count - places.most_offset();
  const auto is_inside = [=](int64_t start) { return start >= least && start < limit; };
  if constexpr (std::is_same_v<A, T>) {
    if (places.rows == 1 && places.is_dense() && is_inside(places.start(0))) return data + places.start(0);
  }
  run<T>([=] {
    for (int row = 0; row < places.rows; ++row) {
      const int64_t start = places.start(row);
      A* __restrict to = space + row * columns;
      if (!is_inside(start)) {
        for (int j = 0; j < columns; ++j) {
          const int64_t at = start + places.offset(j);
          to[j] = at >= 0 && at < count ? converted<A>(data[at]) : 0;
        }
      } else if (places.spread) {
        for (int j = 0; j < columns; ++j) to[j] = converted<A>(data[start + places.offset(j)]);
      } else if (step == 1) {
        for (int j = 0; j < columns; ++j) to[j] = converted<A>(data[start + j]);
      } else if (step == 0) {
        std::fill_n(to, columns, converted<A>(data[start]));
      } else {
        for (int j = 0; j < columns; ++j) to[j] = converted<A>(data[start + j * step]);
      }
    }
  });
  return space;
}

template <class A>
using Total = std::conditional_t<std::is_integral_v<A>, int64_t, double>;

// Calls `visit` with a value of the type, the function that folds, and what that starts from.
template <class Visit>
void with_fold(const Instruction& instruction, const Visit& visit) {
  with_computed_type(instruction.type, [&](auto zero) {
    using Limits = std::numeric_limits<decltype(zero)>;
    const auto most = Limits::has_infinity ? Limits::infinity() : Limits::max();
    if (instruction.op == Op::kSumInto) {
      return visit(zero, [](auto a, auto b) -> decltype(a) { return Wrapping<decltype(a)>(a) + b; });
    }
    if (instruction.op == Op::kMinimumInto) return visit(most, [](auto a, auto b) { return minimum(a, b); });
    visit(Limits::has_infinity ? -most : Limits::min(), [](auto a, auto b) { return maximum(a, b); });
  });
}

template <class A, class Fold>
A fold_row(const A* values, int count, A start, Fold fold) {
  int done = 0;
  if (count >= kPartialTotals) {
    A partial[kPartialTotals];
    for (int j = 0; j < kPartialTotals; ++j) partial[j] = values[j];
    for (done = kPartialTotals; done + kPartialTotals <= count; done += kPartialTotals) {
#pragma GCC unroll 1
      for (int j = 0; j < kPartialTotals; ++j) partial[j] = fold(partial[j], values[done + j]);
    }
#pragma GCC unroll 5
    for (int half = kPartialTotals / 2; half > 0; half /= 2) {
      for (int j = 0; j < half; ++j) partial[j] = fold(partial[j], partial[j + half]);
    }
    start = partial[0];
  }
  for (; done < count; ++done) start = fold(start, values[done]);
  return start;
}

template <class A, class Fold>
void fold_tile(const A* values, Places places, Total<A>* totals, A* __restrict space, A start, Fold fold) {
  const bool is_even = !places.spread;
  if (places.row_step == 0 && places.column_step == 0 && is_even) places.columns *= places.rows, places.rows = 1;
  const int columns = places.columns;
  if (places.row_step == 0 && places.rows > 1) {
    for (int j = 0; j < columns; ++j) space[j] = fold(values[j], values[columns + j]);
    for (int row = 2; row < places.rows; ++row) {
      for (int j = 0; j < columns; ++j) space[j] = fold(space[j], values[row * columns + j]);
    }
    values = space, places.rows = 1;
  }
  for (int row = 0; row < places.rows; ++row, values += columns) {
    Total<A>* to = totals + places.start(row);
    if (is_even && places.column_step == 0) {
      *to = fold(*to, Total<A>(fold_row(values, columns, start, fold)));
    } else if (is_even && places.column_step == 1) {
      for (int j = 0; j < columns; ++j) to[j] = fold(to[j], Total<A>(values[j]));
    } else {
      for (int j = 0; j < columns; ++j) to[places.offset(j)] = fold(to[places.offset(j)], Total<A>(values[j]));
    }
  }
}

}  // namespace

const void* load(const Instruction& instruction, const Buffer& buffer, Places places, void* space) {
  const void* found = nullptr;
  with_computed_type(instruction.type, [&](auto a) {
    with_stored_type<decltype(a)>(buffer.type, [&](auto held) {
      const auto* data = static_cast<const decltype(held)*>(buffer.data);
      found = load_as(data, buffer.count, as_one_row_if_dense(places), static_cast<decltype(a)*>(space));
    });
  });
  return found;
}

void fill(const Instruction& instruction, Places places, void* space) {
  with_computed_type(instruction.type, [&](auto zero) {
    using A = decltype(zero);
    const int columns = places.columns;
    for (int row = 0; row < places.rows; ++row) {
      A* to = static_cast<A*>(space) + row * columns;
      const int64_t start = places.start(row), step = places.column_step, last = start + (columns - 1) * step;
      if (instruction.op == Op::kConstant) {
        std::fill_n(to, columns, A(bit_cast<Total<A>>(instruction.detail)));
      } else if (instruction.op == Op::kPosition) {
        for (int j = 0; j < columns; ++j) to[j] = start + places.offset(j);
      } else if (places.spread) {
        for (int j = 0; j < columns; ++j) to[j] = start + places.offset(j) >= 0;
      } else if ((start >= 0) == (last >= 0)) {
        std::fill_n(to, columns, start >= 0);
      } else {
        const int before = start >= 0 ? start / -step + 1 : ceil_div(-start, step);
        std::fill_n(std::fill_n(to, before, start >= 0), columns - before, last >= 0);
      }
    }
  });
}

void store(const Instruction& instruction, const void* values, Places given, const Buffer& buffer) {
  const Places places = as_one_row_if_dense(given);
  with_computed_type(instruction.type, [&](auto a) {
    with_stored_type<decltype(a)>(buffer.type, [&](auto held) {
      using T = decltype(held);
      run<T>([=] {
        for (int row = 0; row < places.rows; ++row) {
          const auto* from = static_cast<const decltype(a)*>(values) + row * places.columns;
          T* __restrict to = static_cast<T*>(buffer.data) + places.start(row);
          if (static_cast<const void*>(from) == static_cast<T*>(buffer.data) + places.start(row)) return;  // made there
          if (!places.spread && places.column_step == 1) {
            for (int j = 0; j < places.columns; ++j) to[j] = converted<T>(from[j]);
          } else {
            for (int j = 0; j < places.columns; ++j) to[places.offset(j)] = converted<T>(from[j]);
          }
        }
      });
    });
  });
}

void clear(const Instruction& instruction, void* totals, int64_t count) {
  with_fold(instruction,
            [&](auto start, auto) { std::fill_n(static_cast<Total<decltype(start)>*>(totals), count, start); });
}

void fold(const Instruction& instruction, const void* values, Places places, void* totals, void* space) {
  with_fold(instruction, [&](auto start, auto function) {
    using A = decltype(start);
    run<A>([=] {
      fold_tile(static_cast<const A*>(values), places, static_cast<Total<A>*>(totals), static_cast<A*>(space), start,
                function);
    });
  });
}

void finish(const Instruction& instruction, const void* totals, int64_t parts, const Buffer& buffer, int64_t begin,
            int64_t end) {
  with_fold(instruction, [&](auto start, auto function) {
    using A = decltype(start);
    with_stored_type<A>(buffer.type, [&](auto held) {
      for (int64_t i = begin; i < end; ++i) {
        const Total<A>* own = static_cast<const Total<A>*>(totals) + i;
        Total<A> total = *own;
        for (int64_t part = 1; part < parts; ++part) total = function(total, own[part * buffer.count]);
        static_cast<decltype(held)*>(buffer.data)[i] = converted<decltype(held)>(total);
      }
    });
  });
}

}  // namespace ort_ops::region
