// One step of an LSTM or a GRU for one hidden unit, forward and backward.
#pragma once

#include "primitives/exponential.h"

namespace ort_ops::recurrence {

// X and Y are in the order of time. All that is saved for the gradient is in the order of the steps.
struct Sizes {
  int64_t steps, batch, directions, hidden;
  bool is_gru, reverse;
  const int64_t* lengths;

  ORT_OPS_HOST_DEVICE int64_t width() const { return (is_gru ? 3 : 4) * hidden; }
  ORT_OPS_HOST_DEVICE int64_t states() const { return directions * batch; }
};

// One sequence in one direction at one step, as row numbers in the several layouts.
struct Row {
  ORT_OPS_HOST_DEVICE Row(const Sizes& sizes, int64_t step, int64_t state) : state(state) {
    direction = state >= sizes.batch;
    const int64_t sequence = state - direction * sizes.batch;
    const int64_t time = (direction == 1) != sizes.reverse ? sizes.steps - 1 - step : step;
    timed = (time * sizes.batch + sequence) * sizes.directions + direction;
    saved = (direction * sizes.steps + step) * sizes.batch + sequence;
    is_live = !sizes.lengths || time < sizes.lengths[sequence];
  }

  int64_t state, direction, timed, saved;
  bool is_live;
};

template <class T>
struct Forward {
  using A = Wide<T>;

  Sizes sizes;
  const T* x;
  const A *bias, *recalled;
  T *y, *hidden, *earlier_hidden, *gates;
  A *memory, *earlier_memory;

  template <bool kIsGru>
  ORT_OPS_HOST_DEVICE void unit(const Row& row, int64_t j) const {
    const int64_t size = sizes.hidden, own = row.state * size + j;
    const T* given = x + row.timed * sizes.width() + j;
    const A *more = recalled + row.state * sizes.width() + j, old = memory[own];
    const A first = sigmoid_of(widen(given[0]) + more[0]), second = sigmoid_of(widen(given[size]) + more[size]);
    A third, fourth, next, out;
    if constexpr (kIsGru) {  // update, reset, the candidate, and what reset has scaled
      fourth = more[2 * size] + bias[row.direction * size + j];
      third = tanh_of(widen(given[2 * size]) + second * fourth);
      out = next = (1 - first) * third + first * old;
    } else {  // input, output, forget, and the candidate
      third = sigmoid_of(widen(given[2 * size]) + more[2 * size]);
      fourth = tanh_of(widen(given[3 * size]) + more[3 * size]);
      next = third * old + first * fourth;
      out = second * tanh_of(next);
    }
    T* saved = gates + row.saved * 4 * size + j;
    saved[0] = narrow<T>(first), saved[size] = narrow<T>(second);
    saved[2 * size] = narrow<T>(third), saved[3 * size] = narrow<T>(fourth);
    const T before = hidden[own];
    earlier_hidden[row.saved * size + j] = before, earlier_memory[row.saved * size + j] = old;
    hidden[own] = narrow<T>(row.is_live ? out : widen(before)), memory[own] = row.is_live ? next : old;
    y[row.timed * size + j] = narrow<T>(row.is_live ? out : 0);
  }
};

template <class T>
struct Backward {
  using A = Wide<T>;

  Sizes sizes;
  const T *d_y, *gates;
  const A* earlier_memory;
  T *d_x, *d_recalled;
  A *d_hidden, *d_memory;  // the product with the weights is then added to the first

  template <bool kIsGru>
  ORT_OPS_HOST_DEVICE void unit(const Row& row, int64_t j) const {
    const int64_t size = sizes.hidden, own = row.state * size + j;
    const T* saved = gates + row.saved * 4 * size + j;
    const A first = widen(saved[0]), second = widen(saved[size]), third = widen(saved[2 * size]);
    const A fourth = widen(saved[3 * size]), old = earlier_memory[row.saved * size + j];
    const A carried = d_hidden[own], d_later = d_memory[own], d_out = carried + widen(d_y[row.timed * size + j]);
    const auto write = [&](int gate, A to_x, A to_recalled) {
      d_x[row.timed * sizes.width() + gate * size + j] = narrow<T>(row.is_live ? to_x : 0);
      d_recalled[row.saved * sizes.width() + gate * size + j] = narrow<T>(row.is_live ? to_recalled : 0);
    };
    A d_old;
    if constexpr (kIsGru) {
      const A d_next = d_out + d_later, d_third = d_next * (1 - first) * (1 - third * third);
      const A d_first = d_next * (old - third) * first * (1 - first),
              d_second = d_third * fourth * second * (1 - second);
      write(0, d_first, d_first), write(1, d_second, d_second), write(2, d_third, d_third * second);
      d_old = d_next * first;
    } else {
      const A squashed = tanh_of(third * old + first * fourth);
      const A d_next = d_later + d_out * second * (1 - squashed * squashed);
      const A d_first = d_next * fourth * first * (1 - first), d_second = d_out * squashed * second * (1 - second);
      const A d_third = d_next * old * third * (1 - third), d_fourth = d_next * first * (1 - fourth * fourth);
      write(0, d_first, d_first), write(1, d_second, d_second), write(2, d_third, d_third),
          write(3, d_fourth, d_fourth);
      d_old = d_next * third;
    }
    d_hidden[own] = row.is_live ? 0 : carried, d_memory[own] = row.is_live ? d_old : d_later;
  }
};

}  // namespace ort_ops::recurrence
