#pragma once

#include "ops/attention/problem.h"
#include "plugin/call.h"

namespace ort_ops::attention {

void check_mask(const Tensor& bias, const Tensor& blanks);

struct Settings {
  explicit Settings(const Attributes& attributes);

  int64_t heads, kv_heads;
  float scale, dropout;
  bool guarded, tf32;
  DropoutSeed seed;
};

// The inputs that the operator and its gradient share, checked.
class Operands {
 public:
  static std::vector<Parameter> after(std::vector<Parameter> leading);

  Operands(const Call& call, size_t first, const Settings& settings);

  Shape out_shape() const { return {q.shape[0], q.shape[1], settings_.heads * value_size_}; }
  Shape stats_shape() const { return {q.shape[0], settings_.heads, q.shape[1], 2}; }

  template <class T>
  Heads<T> out(T* data) const {
    return {data, q.shape[1], settings_.heads * value_size_, value_size_};
  }

  // Finds the heads in tensors of the shapes of Q, K and V.
  template <class T>
  void locate(T* in_q, T* in_k, T* in_v, Heads<T>& queries, Heads<T>& keys, Heads<T>& values) const {
    queries = keys = values = {in_q, q.shape[1], q.shape[2], size_};
    if (k) {
      keys = {in_k, k.shape[1], k.shape[2], size_};
      values = {in_v, v.shape[1], v.shape[2], value_size_};
    } else if (in_q) {
      keys.data = in_q + settings_.heads * size_;
      values.data = keys.data + settings_.kv_heads * size_;
    }
  }

  template <class T>
  void describe_to(Problem<T>& problem) const {
    problem.batch = q.shape[0], problem.heads = settings_.heads, problem.group = settings_.heads / settings_.kv_heads;
    problem.scale = settings_.scale, problem.guarded = settings_.guarded, problem.tf32 = settings_.tf32;
    locate(q.data<T>(), k.data<T>(), v.data<T>(), problem.q, problem.k, problem.v);
    if (const float ratio = settings_.dropout; ratio > 0) {
      problem.dropout = {step.data<int64_t>(), settings_.seed, DropoutMask<Wide<T>>::at_step({}, 0, ratio)};
    }
    if (spans) problem.mask = {nullptr, nullptr, spans.data<int64_t>(), problem.queries(), 0, 1, 0, 0};
    if (!bias) return;
    const Shape& shape = bias.shape;
    const auto stride = [&](int axis, int64_t rows) { return shape[axis] == 1 ? 0 : rows; };
    // The spans of a bias that is the same for all keys say nothing about them.
    const int64_t* usable = shape[3] == problem.keys() ? spans.data<int64_t>() : nullptr;
    problem.mask = {bias.data<Wide<T>>(), blanks.data<uint8_t>(), usable,   stride(0, shape[1] * shape[2]),
                    stride(1, shape[2]),  stride(2, 1),           shape[3], stride(3, 1)};
  }

  const Tensor q, k, v, bias, blanks, spans, step;

 private:
  const Settings& settings_;
  int64_t size_ = 0, value_size_ = 0;
};

// Each device defines `attend`, `attend_backward` and `find_spans`.
struct FusedAttention : Settings {
  using Settings::Settings;

  static Signature signature() {
    return {kInternalDomain, "FusedAttention", Operands::after({}), {{"Out"}, {"Stats", kOptional | kWide}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Operands operands(call, 0, *this);
    Forward<T> problem{};
    operands.describe_to(problem);
    problem.out = operands.out(call.template output<T>(0, operands.out_shape()));
    problem.stats = call.template output<Wide<T>>(1, operands.stats_shape());
    if (element_count(operands.stats_shape()) > 0) attend(call, problem);
  }
};

template <bool kOfScores>
struct AttentionGradient : Settings {
  using Settings::Settings;

  static Signature signature() {
    Signature found{kInternalDomain,
                    kOfScores ? "BiasedAttentionGrad" : "FusedAttentionGrad",
                    Operands::after({{"dOut"}, {"Out"}, {"Stats", kWide}}),
                    {{"dQ", kOptional}, {"dK", kOptional}, {"dV", kOptional}}};
    if (kOfScores) found.outputs.push_back({"dScores", kWide});
    return found;
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Operands operands(call, 3, *this);
    const Tensor d_out = call.input(0), out = call.input(1), stats = call.input(2);
    d_out.require_shape(operands.out_shape(), "the output");
    out.require_shape(operands.out_shape(), "the output");
    stats.require_shape(operands.stats_shape(), "the summary");

    const Tensor* inputs[] = {&operands.q, &operands.k, &operands.v};
    T* gradients[3];
    for (int index = 0; index < 3; ++index) {
      const Shape shape = *inputs[index] ? inputs[index]->shape : Shape{out.shape[0], out.shape[1], 0};
      gradients[index] = call.template output<T>(index, shape);
      const bool is_idle = out.size() == 0 || (operands.k && operands.k.shape[1] == 0);
      if (gradients[index] && is_idle) call.fill_zeros(gradients[index], element_count(shape));
    }
    Backward<T> problem{};
    operands.describe_to(problem);
    problem.d_out = operands.out(d_out.data<T>()), problem.out = operands.out(out.data<T>());
    problem.stats = stats.data<Wide<T>>();
    operands.locate(gradients[0], gradients[1], gradients[2], problem.d_q, problem.d_k, problem.d_v);
    if constexpr (kOfScores) {
      if (!operands.bias || operands.blanks || operands.spans) fail("needs Bias, and takes neither Blanks nor Spans.");
      const Shape shape{problem.batch, problem.heads, problem.queries(), problem.keys()};
      problem.d_scores = call.template output<Wide<T>>(3, shape);
      if (out.size() == 0) call.fill_zeros(problem.d_scores, element_count(shape));
      // The kernels that make dQ make this too.
      if (!problem.d_q.data) problem.d_q.data = call.template scratch<T>(operands.q.size());
    }
    if (out.size() > 0 && problem.keys() > 0) attend_backward(call, problem);
  }
};

using FusedAttentionGrad = AttentionGradient<false>;
using BiasedAttentionGrad = AttentionGradient<true>;

template <class T>
struct MaskRows {
  const T* bias;
  const uint8_t* blanks;
  int64_t rows, keys;
  int64_t* spans;
};

struct AttentionSpans {
  static Signature signature() {
    return {kInternalDomain, "AttentionSpans", {{"Bias"}, {"Blanks", kOptional | kUInt8}}, {{"Spans", kInt64}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor bias = call.input(0), blanks = call.input(1);
    check_mask(bias, blanks);
    const Shape shape{bias.shape[0], bias.shape[1], bias.shape[2], 3};
    const MaskRows<T> mask{bias.data<T>(), blanks.data<uint8_t>(), element_count(shape) / 3, bias.shape[3],
                           call.template output<int64_t>(0, shape)};
    if (mask.rows > 0) find_spans(call, mask);
  }
};

}  // namespace ort_ops::attention
