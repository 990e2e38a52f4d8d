// Each device defines `evaluate(call, pass)` for both passes.
#pragma once

#include <cinttypes>

#include "ops/ctc/lattice.h"
#include "plugin/call.h"

namespace ort_ops {
namespace ctc {

constexpr int64_t kMostLabels = 1 << 20;

template <class T>
struct Forward {
  Batch batch;
  const T* x;
  Wide<T>* losses;
  LogSumExp<Wide<T>>* log_sums;  // [rows, frames]
  Wide<T>* occupancy;            // [rows, frames, slots]; may be null
};

template <class T>
struct Backward {
  Batch batch;
  const T* x;
  const Wide<T>* d_losses;
  const LogSumExp<Wide<T>>* log_sums;
  const Wide<T>* occupancy;
  T* d_x;
};

inline Batch batch_of(const Tensor& x, const Tensor& labels, const Tensor& lengths, int64_t blank) {
  x.require_rank(3);
  labels.require_rank(2);
  labels.require_shape({x.shape[0], labels.shape[1]}, "X's rows");
  lengths.require_shape({x.shape[0]}, "a column");
  if (blank < 0 || blank >= x.shape[2]) {
    fail("blank is %" PRId64 ", but X has only %" PRId64 " classes.", blank, x.shape[2]);
  }
  if (labels.shape[1] > kMostLabels) fail("Labels is wider than %" PRId64 ". Cut the sequences.", kMostLabels);
  return {x.shape[0], x.shape[1], x.shape[2], labels.shape[1], blank, labels.data<int64_t>(), lengths.data<int64_t>()};
}

}  // namespace ctc

struct Ctc {
  static Signature signature() {
    return {kInternalDomain,
            "Ctc",
            {{"X"}, {"Labels", kInt64}, {"Lengths", kInt64 | kOptional}},
            {{"Losses", kWide}, {"LogSumExp", kWide | kOptional}, {"Occupancy", kWide | kOptional}}};
  }

  explicit Ctc(const Attributes& attributes) : blank(attributes.integer("blank", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0);
    const ctc::Batch batch = ctc::batch_of(x, call.input(1), call.input(2), blank);
    ctc::Forward<T> pass{batch, x.data<T>(), call.template output<A>(0, {batch.rows}),
                         call.template output<LogSumExp<A>>(1, {batch.rows, batch.frames, 2}),
                         call.template output<A>(2, {batch.rows, batch.frames, batch.slots()})};
    if (!pass.log_sums) pass.log_sums = call.template scratch<LogSumExp<A>>(batch.rows * batch.frames);
    if (batch.rows > 0) evaluate(call, pass);
  }

  int64_t blank;
};

struct CtcGrad {
  static Signature signature() {
    return {kInternalDomain,
            "CtcGrad",
            {{"X"}, {"Labels", kInt64}, {"dLosses", kWide}, {"LogSumExp", kWide}, {"Occupancy", kWide}},
            {{"dX"}}};
  }

  explicit CtcGrad(const Attributes& attributes) : blank(attributes.integer("blank", 0)) {}

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Tensor x = call.input(0), d_losses = call.input(2), log_sums = call.input(3), occupancy = call.input(4);
    const ctc::Batch batch = ctc::batch_of(x, call.input(1), Tensor{}, blank);
    d_losses.require_shape({batch.rows}, "a column");
    log_sums.require_shape({batch.rows, batch.frames, 2}, "a column pair");
    occupancy.require_shape({batch.rows, batch.frames, batch.slots()}, "the lattice");
    T* d_x = call.template output<T>(0, x.shape);
    if (x.size() == 0) return;
    evaluate(call, ctc::Backward<T>{batch, x.data<T>(), d_losses.data<A>(), log_sums.data<LogSumExp<A>>(),
                                    occupancy.data<A>(), d_x});
  }

  int64_t blank;
};

}  // namespace ort_ops
