#include <algorithm>
#include <numeric>

#include "ops/ctc/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/rows.h"

namespace ort_ops {
namespace ctc {
namespace {

constexpr int64_t kCellCost = 32;  // in copied elements

// Fills `history` [turns, states], and returns the last turn's row.
template <class A>
const A* follow(const Walk& walk, const A* emissions, int64_t slots, A* history) {
  const A* before = nullptr;
  for (int64_t turn = 0; turn < walk.frames; ++turn) {
    const A* own = emissions + walk.frame(turn) * slots;
    A* now = history + turn * walk.states;
    for (int place = 0; place < walk.states; ++place) {
      now[place] = Walk::arrival(before, place, walk.may_skip(place)) + own[walk.slot(place)];
    }
    before = now;
  }
  return before;
}

template <class A>
void share_out(const Walk& walk, const A* forwards, const A* backwards, const A* emissions, int64_t slots, A loss,
               A* shares) {
  for (int64_t frame = 0; frame < walk.frames; ++frame, emissions += slots, shares += slots) {
    const A *ahead = forwards + frame * walk.states, *behind = backwards + (walk.frames - frame) * walk.states - 1;
    for (int state = 0; state < walk.states; ++state) {
      shares[walk.slot(state)] += occupancy(ahead[state], behind[-state], emissions[walk.slot(state)], loss);
    }
  }
}

}  // namespace
}  // namespace ctc

template <class T>
void evaluate(Cpu& call, const ctc::Forward<T>& pass) {
  using A = Wide<T>;
  const ctc::Batch& batch = pass.batch;
  const int64_t slots = batch.slots(), cells = element_count({batch.frames, batch.states()});
  A *emissions = call.scratch<A>(element_count({batch.rows, batch.frames, slots})),
    *histories = call.scratch<A>(element_count({batch.rows, 2, cells}));
  call.parallel_for(batch.rows * batch.frames, batch.classes * cpu::kRowCost + slots, [&](int64_t first, int64_t last) {
    cpu::Source<A> x(pass.x);
    for (int64_t line = first; line < last; ++line) {
      const LogSumExp<A> total = pass.log_sums[line] = cpu::log_sum_exp(x, line * batch.classes, batch.classes);
      for (int64_t slot = 0; slot < slots; ++slot) {
        emissions[line * slots + slot] =
            batch.emission(pass.x + line * batch.classes, line / batch.frames, slot, total);
      }
    }
  });
  call.parallel_for(batch.rows, (cells + 1) * ctc::kCellCost, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const ctc::Walk walk(batch, row, false);
      const A* own = emissions + row * batch.frames * slots;
      A *forwards = histories + 2 * row * cells, *backwards = forwards + cells;
      pass.losses[row] = walk.loss(ctc::follow(walk, own, slots, forwards));
      if (!pass.occupancy) continue;
      A* shares = pass.occupancy + row * batch.frames * slots;
      std::fill_n(shares, batch.frames * slots, 0);
      ctc::follow(ctc::Walk(batch, row, true), own, slots, backwards);
      ctc::share_out(walk, forwards, backwards, own, slots, pass.losses[row], shares);
    }
  });
}

template <class T>
void evaluate(Cpu& call, const ctc::Backward<T>& pass) {
  using A = Wide<T>;
  const ctc::Batch& batch = pass.batch;
  const int64_t slots = batch.slots(), classes = batch.classes;
  call.parallel_for(batch.rows * batch.frames, classes * cpu::kRowCost + slots, [&](int64_t first, int64_t last) {
    cpu::Source<A> x(pass.x);
    const cpu::Sink<A> d_x(pass.d_x);
    std::vector<A> taken(classes);
    for (int64_t line = first; line < last; ++line) {
      const int64_t row = line / batch.frames;
      const A *shares = pass.occupancy + line * slots, total = std::accumulate(shares, shares + slots, A{0});
      const auto each_class = [&](auto visit) {
        for (int64_t slot = 0; slot < slots; ++slot) {
          if (const int64_t own = batch.class_of(row, slot); own >= 0 && own < classes) visit(taken[own], shares[slot]);
        }
      };
      each_class([](A& sum, A share) { sum += share; });
      const A factor = pass.d_losses[row];
      const LogSumExp<A> log_sum = pass.log_sums[line];
      cpu::for_each_chunk(classes, [&](int64_t column, int count) {
        const A *values = x(line * classes + column, count), *own = taken.data() + column;
        d_x(line * classes + column, count,
            [=](int i) { return ((total == 0 ? 0 : total * log_sum.probability(values[i])) - own[i]) * factor; });
      });
      each_class([](A& sum, A) { sum = 0; });
    }
  });
}

static const Registration<Cpu, Ctc, CtcGrad> registration;

}  // namespace ort_ops
