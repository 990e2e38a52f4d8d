// Each step is one product for all directions, and one pass over its result.
#pragma once

#include "ops/recurrence/math.h"
#include "plugin/call.h"
#include "primitives/batched_product.h"
#include "primitives/operands.h"

namespace ort_ops::recurrence {

struct Settings {
  explicit Settings(const Attributes& attributes)
      : is_gru(attributes.integer("gru", 0)),
        reverse(attributes.integer("reverse", 0)),
        tf32(attributes.integer("tf32", 0)) {}

  // `timed` is X or dY.
  Sizes sizes_of(const Tensor& timed, const Tensor& weights, const Tensor& lengths) const {
    timed.require_rank(3);
    weights.require_rank(3);
    const Sizes sizes{timed.shape[0], timed.shape[1], weights.shape[0],       weights.shape[2],
                      is_gru,         reverse,        lengths.data<int64_t>()};
    weights.require_shape({lesser(greater(sizes.directions, 1), 2), sizes.width(), sizes.hidden}, "a layer");
    lengths.require_shape({sizes.batch}, "the batch");
    return sizes;
  }

  static Shape state(const Sizes& sizes) { return {sizes.directions, sizes.batch, sizes.hidden}; }
  static Shape saved(const Sizes& sizes, int64_t width) { return {sizes.directions, sizes.steps, sizes.batch, width}; }
  static Shape timed(const Sizes& sizes, int64_t width) { return {sizes.steps, sizes.batch, sizes.directions * width}; }

  bool is_gru, reverse, tf32;
};

// Each device defines `for_each_unit(call, cell, step)`, and `laid_for_products`, which may transpose the weights.
struct Recurrence : Settings {
  using Settings::Settings;

  static Signature signature() {
    return {kInternalDomain,
            "Recurrence",
            {{"X"}, {"R"}, {"Hidden"}, {"Memory", kWide}, {"Bias", kWide}, {"Lengths", kOptional | kInt64}},
            {{"Y"}, {"LastHidden"}, {"LastMemory", kWide}, {"Hiddens"}, {"Memories", kWide}, {"Gates"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0), weights = call.input(1), hidden = call.input(2), memory = call.input(3);
    const Tensor bias = call.input(4);
    const Sizes sizes = sizes_of(x, weights, call.input(5));
    x.require_shape(timed(sizes, sizes.width()), "the gates");
    for (const Tensor& each : {hidden, memory}) each.require_shape(state(sizes), "the state");
    bias.require_shape({sizes.directions, sizes.hidden}, "a layer");

    A* recalled = call.template scratch<A>(sizes.states() * sizes.width());
    Forward<T> cell{sizes, x.data<T>(), bias.data<A>(), recalled, {}, {}, {}, {}, {}, {}};
    cell.y = call.template output<T>(0, timed(sizes, sizes.hidden));
    cell.hidden = call.template output<T>(1, state(sizes));
    cell.memory = call.template output<A>(2, state(sizes));
    cell.earlier_hidden = call.template output<T>(3, saved(sizes, sizes.hidden));
    cell.earlier_memory = call.template output<A>(4, saved(sizes, sizes.hidden));
    cell.gates = call.template output<T>(5, saved(sizes, 4 * sizes.hidden));
    if (hidden.size() == 0) return;
    const bool has_history = cell.y && cell.earlier_hidden && cell.earlier_memory && cell.gates;
    if (!cell.hidden || !cell.memory || (sizes.steps > 0 && !has_history)) {
      fail("All its outputs are required.");
    }
    call.copy(hidden.data<T>(), hidden.size(), cell.hidden);
    call.copy(memory.data<A>(), memory.size(), cell.memory);
    const Matrices<T> left{cell.hidden, sizes.batch * sizes.hidden, false};
    const Matrices<T> right = laid_for_products(call, sizes, weights.data<T>());
    for (int64_t step = 0; step < sizes.steps; ++step) {
      multiply_batch(call, BatchedProduct<T, A>{sizes.directions, sizes.batch, sizes.width(), sizes.hidden, left, right,
                                                recalled, false, tf32});
      for_each_unit(call, cell, step);
    }
  }
};

struct RecurrenceGrad : Settings {
  using Settings::Settings;

  static Signature signature() {
    return {kInternalDomain,
            "RecurrenceGrad",
            {{"dY"},
             {"R"},
             {"dLastHidden", kWide},
             {"dLastMemory", kWide},
             {"Memories", kWide},
             {"Gates"},
             {"Lengths", kOptional | kInt64}},
            {{"dX"}, {"dRecalled"}, {"dHidden", kWide}, {"dMemory", kWide}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor d_y = call.input(0), weights = call.input(1), d_hidden = call.input(2), d_memory = call.input(3);
    const Tensor memories = call.input(4), gates = call.input(5);
    const Sizes sizes = sizes_of(d_y, weights, call.input(6));
    d_y.require_shape(timed(sizes, sizes.hidden), "the output");
    for (const Tensor& each : {d_hidden, d_memory}) each.require_shape(state(sizes), "the state");
    memories.require_shape(saved(sizes, sizes.hidden), "the history");
    gates.require_shape(saved(sizes, 4 * sizes.hidden), "the history");

    Backward<T> cell{sizes, d_y.data<T>(), gates.data<T>(), memories.data<A>(), {}, {}, {}, {}};
    cell.d_x = call.template output<T>(0, timed(sizes, sizes.width()));
    cell.d_recalled = call.template output<T>(1, saved(sizes, sizes.width()));
    cell.d_hidden = call.template output<A>(2, state(sizes));
    cell.d_memory = call.template output<A>(3, state(sizes));
    if (d_hidden.size() == 0) return;
    if (sizes.steps > 0 && (!cell.d_x || !cell.d_recalled)) fail("All its outputs are required.");
    if (!cell.d_hidden || !cell.d_memory) fail("All its outputs are required.");
    call.copy(d_hidden.data<A>(), d_hidden.size(), cell.d_hidden);
    call.copy(d_memory.data<A>(), d_memory.size(), cell.d_memory);
    const int64_t area = sizes.batch * sizes.width();
    const Matrices<T> right{weights.data<T>(), sizes.width() * sizes.hidden, false};
    for (int64_t step = sizes.steps; step-- > 0;) {
      for_each_unit(call, cell, step);
      const Matrices<T> left{cell.d_recalled + step * area, sizes.steps * area, false};
      multiply_batch(call, BatchedProduct<T, A>{sizes.directions, sizes.batch, sizes.hidden, sizes.width(), left, right,
                                                cell.d_hidden, true, tf32});
    }
  }
};

}  // namespace ort_ops::recurrence
