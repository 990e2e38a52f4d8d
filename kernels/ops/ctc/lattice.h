// The paths that spell a row's labels. Even states are blanks, and state 2s + 1 is label s.
#pragma once

#include "primitives/exponential.h"
#include "primitives/integers.h"

namespace ort_ops::ctc {

template <class A>
constexpr A kNever = -A(INFINITY);

template <class A>
ORT_OPS_HOST_DEVICE A log_add(A a, A b, A c) {
  const A top = greater(a, greater(b, c)), shift = top == kNever<A> ? 0 : top;
  return shift + std::log(exp_nonpositive(a - shift) + exp_nonpositive(b - shift) + exp_nonpositive(c - shift));
}

// Each frame has a slot for the blank, and then one for each label.
struct Batch {
  int64_t rows, frames, classes, longest, blank;
  const int64_t *labels, *lengths;  // the second may be null

  ORT_OPS_HOST_DEVICE int64_t slots() const { return longest + 1; }
  ORT_OPS_HOST_DEVICE int64_t states() const { return 2 * longest + 1; }
  ORT_OPS_HOST_DEVICE int64_t frames_of(int64_t row) const {
    return lengths ? greater(lesser(lengths[row], frames), 0) : frames;
  }
  // -1 for padding, and `classes` for a label that is no class.
  ORT_OPS_HOST_DEVICE int64_t class_of(int64_t row, int64_t slot) const {
    if (slot == 0) return blank;
    const int64_t label = labels[row * longest + slot - 1];
    return label < 0 ? -1 : label == blank ? classes : lesser(label, classes);
  }
  template <class T>
  ORT_OPS_HOST_DEVICE Wide<T> emission(const T* scores, int64_t row, int64_t slot, LogSumExp<Wide<T>> total) const {
    const int64_t own = class_of(row, slot);
    return own < 0 || own == classes ? 0 : total.log_probability(widen(scores[own]));
  }
};

// One row, in one direction of time. Backwards, frames and states count from their ends, and the rules are the same.
struct Walk {
  ORT_OPS_HOST_DEVICE Walk(const Batch& batch, int64_t row, bool is_backwards)
      : labels(batch.labels + row * batch.longest), frames(batch.frames_of(row)), is_backwards(is_backwards) {
    int length = 0;
    for (; length < batch.longest && labels[length] >= 0; ++length) {
      has_bad_label |= batch.class_of(row, length + 1) == batch.classes;
    }
    states = 2 * length + 1;
  }

  ORT_OPS_HOST_DEVICE int64_t frame(int64_t turn) const { return is_backwards ? frames - 1 - turn : turn; }
  ORT_OPS_HOST_DEVICE int state(int place) const { return is_backwards ? states - 1 - place : place; }
  ORT_OPS_HOST_DEVICE int slot(int place) const { return place % 2 ? state(place) / 2 + 1 : 0; }
  // Whether a path may leave out the blank before this place.
  ORT_OPS_HOST_DEVICE bool may_skip(int place) const {
    return place % 2 && place > 1 && labels[state(place) / 2] != labels[state(place - 2) / 2];
  }

  // The log probability of arriving at a place, from those of the turn before; null at the first turn.
  template <class A>
  ORT_OPS_HOST_DEVICE static A arrival(const A* before, int place, bool skips) {
    if (!before) return place < 2 ? 0 : kNever<A>;
    return log_add(before[place], place > 0 ? before[place - 1] : kNever<A>, skips ? before[place - 2] : kNever<A>);
  }

  template <class A>
  ORT_OPS_HOST_DEVICE A loss(const A* last) const {
    if (has_bad_label) return A(NAN);
    if (!last) return states == 1 ? 0 : -kNever<A>;
    return -log_add(last[states - 1], states > 1 ? last[states - 2] : kNever<A>, kNever<A>);
  }

  const int64_t* labels;
  int64_t frames;
  int states;
  bool is_backwards, has_bad_label = false;
};

// The share of all paths that is in a state. Both directions have counted its emission. Without any path it is 0.
template <class A>
ORT_OPS_HOST_DEVICE A occupancy(A forwards, A backwards, A emission, A loss) {
  if (loss != loss) return loss;
  const bool is_empty = loss == -kNever<A> || forwards == kNever<A>;
  return is_empty ? 0 : exp_nonpositive(lesser(forwards + backwards - emission + loss, A{1}));
}

}  // namespace ort_ops::ctc
