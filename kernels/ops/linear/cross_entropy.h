// A linear layer and the cross-entropy of its logits, a band of rows at a time, so that the logits never exist whole.
#pragma once

#include "ops/linear/operator.h"
#include "primitives/exponential.h"

namespace ort_ops {

// Each device defines `score(call, band)`, which finds each row's loss and writes its gradient over its logits.
template <class T>
struct LogitBand {
  using A = Wide<T>;

  T* logits;
  int64_t rows, classes, stride;
  const int64_t* labels;  // a negative one is ignored, and one that is too large gives NaN
  const A* factors;       // of the gradients; may be null
  A* losses;              // may be null
  A cap;                  // 0 for none
  bool wants_slopes;

  ORT_OPS_HOST_DEVICE bool is_valid(int64_t label) const { return label >= 0 && label < classes; }
  ORT_OPS_HOST_DEVICE A capped(A logit) const { return cap * tanh_of(logit / cap); }
  ORT_OPS_HOST_DEVICE A slope_of_cap(A capped) const { return 1 - (capped / cap) * (capped / cap); }

  // What a row's loss and gradient are multiplied by.
  ORT_OPS_HOST_DEVICE A weight(int64_t label) const { return label < 0 ? 0 : label < classes ? 1 : not_a_number<A>(); }
  ORT_OPS_HOST_DEVICE A factor(int64_t row) const { return weight(labels[row]) * (factors ? factors[row] : 1); }
};

class LogitBands {
 public:
  explicit LogitBands(const Attributes& attributes)
      : transposed_(attributes.integer("transposed", 0)),
        tf32_(attributes.integer("tf32", 0)),
        cap_(attributes.real("cap", 0)) {
    if (!(cap_ >= 0)) fail("cap is %g, but must be 0 or more.", cap_);
  }

 protected:
  struct Operands {
    Tensor x, weight, labels, bias;
    int64_t rows, depth, classes, stride, band_rows;
  };

  // A band is as small as leaves the products their speed.
  template <class T, class Device>
  Operands operands(const Device& call) const {
    constexpr int64_t kAlignedColumns = 64, kLeastBandRows = 128, kHostBandBytes = 1 << 26, kGpuBandBytes = 1 << 29;
    const Tensor x = call.input(0), weight = call.input(1), labels = call.input(2), bias = call.input(3);
    x.require_rank(2);
    weight.require_rank(2);
    const int64_t rows = x.shape[0], depth = weight.shape[transposed_], classes = weight.shape[!transposed_];
    if (x.shape[1] != depth) {
      fail("X has %" PRId64 " columns, but Weight, %s, needs %" PRId64 ".", x.shape[1], describe(weight.shape).c_str(),
           depth);
    }
    if (classes == 0) fail("There must be at least one class.");
    labels.require_shape({rows}, "a column");
    bias.require_shape({classes}, "a row");
    const int64_t stride = classes < kAlignedColumns ? classes : ceil_div(classes, kAlignedColumns) * kAlignedColumns;
    const int64_t fitting = (Device::kIsHost ? kHostBandBytes : kGpuBandBytes) / int64_t{sizeof(T)} / stride;
    const int64_t most = greater(fitting / kLeastBandRows, 1) * kLeastBandRows;
    return {x, weight, labels, bias, rows, depth, classes, stride, lesser(rows, most)};
  }

  // Calls `use(first row, rows, the logits' gradient)` for each band.
  template <class T, class Device, class Use>
  void for_each_band(Device& call, const Operands& given, const Wide<T>* factors, Wide<T>* losses, bool wants_slopes,
                     const Use& use) const {
    T* logits = call.template scratch<T>(given.band_rows * given.stride);
    for (int64_t first = 0; first < given.rows; first += given.band_rows) {
      const Call::ScratchScope scope(call);
      const int64_t rows = lesser(given.band_rows, given.rows - first);
      multiply(call, Multiplication<T, T>{rows, given.classes, given.depth,
                                          Matrix<T>{given.x.data<T>() + first * given.depth, given.depth, false},
                                          Matrix<T>{given.weight.data<T>(), given.weight.shape[1], transposed_}, logits,
                                          given.stride, nullptr, given.bias.data<T>(), tf32_});
      score(call,
            LogitBand<T>{logits, rows, given.classes, given.stride, given.labels.data<int64_t>() + first,
                         factors ? factors + first : nullptr, losses ? losses + first : nullptr, cap_, wants_slopes});
      if (wants_slopes) use(first, rows, logits);
    }
  }

  bool transposed_, tf32_;
  float cap_;
};

struct LinearCrossEntropy : LogitBands {
  using LogitBands::LogitBands;

  static Signature signature() {
    return {kInternalDomain,
            "LinearCrossEntropy",
            {{"X"}, {"Weight"}, {"Labels", kInt64}, {"Bias", kOptional}},
            {{"Losses", kWide}, {"Slopes", kOptional}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Operands given = operands<T>(call);
    Wide<T>* losses = call.template output<Wide<T>>(0, {given.rows});
    T* slopes = call.template output<T>(1, given.x.shape);
    const Matrix<T> turned{given.weight.data<T>(), given.weight.shape[1], !transposed_};
    for_each_band<T>(call, given, nullptr, losses, slopes && given.depth, [&](int64_t first, int64_t rows, T* d) {
      multiply(call, Multiplication<T, T>{rows, given.depth, given.classes, Matrix<T>{d, given.stride, false}, turned,
                                          slopes + first * given.depth, given.depth, nullptr, nullptr, tf32_});
    });
  }
};

struct LinearCrossEntropyGrad : LogitBands {
  using LogitBands::LogitBands;

  static Signature signature() {
    return {kInternalDomain,
            "LinearCrossEntropyGrad",
            {{"X"}, {"Weight"}, {"Labels", kInt64}, {"Bias", kOptional}, {"dLosses", kWide}},
            {{"dWeight", kOptional | kWide}, {"dBias", kOptional | kWide}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    using A = Wide<T>;
    const Operands given = operands<T>(call);
    const Tensor d_losses = call.input(4);
    d_losses.require_shape({given.rows}, "a column");
    const Shape& shape = given.weight.shape;
    A *d_weight = call.template output<A>(0, shape), *d_bias = call.template output<A>(1, {given.classes});
    if (given.rows == 0) {
      if (d_weight) call.fill_zeros(d_weight, given.weight.size());
      if (d_bias) call.fill_zeros(d_bias, given.classes);
      return;
    }
    const int64_t bands = ceil_div(given.rows, given.band_rows);
    A* sums = call.template scratch<A>(d_bias ? (bands + 1) * given.stride : 0);  // of each band, and then of all
    for_each_band<T>(call, given, d_losses.data<A>(), nullptr, true, [&](int64_t first, int64_t rows, T* d) {
      if (d_bias) sum_rows(call, d, rows, given.stride, sums + first / given.band_rows * given.stride);
      if (!d_weight || !given.depth) return;
      Matrix<T> left{given.x.data<T>() + first * given.depth, given.depth, false}, right{d, given.stride, false};
      if (transposed_) std::swap(left, right);
      left.transposed = true;
      multiply(call, Multiplication<T, A>{shape[0], shape[1], rows, left, right, d_weight, shape[1],
                                          first ? d_weight : nullptr, nullptr, tf32_});
    });
    if (!d_bias) return;
    sum_rows(call, sums, bands, given.stride, sums + bands * given.stride);
    call.copy(sums + bands * given.stride, given.classes, d_bias);
  }

 private:
  template <class T, class Device>
  static void sum_rows(Device& call, const T* matrix, int64_t rows, int64_t columns, Wide<T>* out) {
    sum(call, Layout{1, rows, columns, 1}, Identity{}, Sums<T>{nullptr, out}, Outputs<T, 0>{}, Dense<T>{matrix});
  }
};

}  // namespace ort_ops
