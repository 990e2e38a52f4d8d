#include "ops/attention/operator.h"

#include <cinttypes>

#include "primitives/dropout_mask.h"

namespace ort_ops::attention {
namespace {

void require_axes(const Tensor& tensor, size_t rank, const char* axes) {
  if (!tensor || tensor.shape.size() == rank) return;
  fail("%s has shape %s, but needs rank %zu. Give it the axes %s.", tensor.name, describe(tensor.shape).c_str(), rank,
       axes);
}

int64_t head_size(const Tensor& tensor, int64_t heads) {
  const int64_t width = tensor.shape[2];
  if (width % heads)
    fail("%s has width %" PRId64 ", which does not split into %" PRId64 " heads.", tensor.name, width, heads);
  return width / heads;
}

}  // namespace

void check_mask(const Tensor& bias, const Tensor& blanks) {
  require_axes(bias, 4, "[batch, heads, queries, keys]; each may be 1");
  if (blanks && !bias) fail("Blanks needs Bias.");
  blanks.require_shape_of(bias);
}

Settings::Settings(const Attributes& attributes)
    : heads(attributes.integer("heads", 1)),
      kv_heads(attributes.integer("kv_heads", 0)),
      scale(attributes.real("scale", 1)),
      dropout(attributes.real("dropout", 0)),
      guarded(attributes.integer("guarded", 0)),
      tf32(attributes.integer("tf32", 0)),
      seed(dropout_seed(attributes)) {
  if (!(dropout >= 0 && dropout < 1)) fail("dropout is %g, but must be at least 0 and below 1.", dropout);
  if (kv_heads == 0) kv_heads = heads;
  if (heads < 1 || heads > INT32_MAX || kv_heads < 1 || heads % kv_heads) {
    fail("heads is %" PRId64 ", but must be a positive multiple of kv_heads, %" PRId64 ".", heads, kv_heads);
  }
}

std::vector<Parameter> Operands::after(std::vector<Parameter> leading) {
  const Parameter shared[] = {{"Q"},
                              {"K", kOptional},
                              {"V", kOptional},
                              {"Bias", kOptional | kWide},
                              {"Blanks", kOptional | kUInt8},
                              {"Spans", kOptional | kInt64},
                              {"Step", kOptional | kInt64}};
  for (const Parameter& parameter : shared) leading.push_back(parameter);
  return leading;
}

Operands::Operands(const Call& call, size_t first, const Settings& settings)
    : q(call.input(first)),
      k(call.input(first + 1)),
      v(call.input(first + 2)),
      bias(call.input(first + 3)),
      blanks(call.input(first + 4)),
      spans(call.input(first + 5)),
      step(call.input(first + 6)),
      settings_(settings) {
  if (settings.dropout > 0 && !step) fail("dropout needs Step.");
  step.require_rank(0);
  if (!k != !v) fail("K and V come together. Give both, or pack both into Q.");
  for (const Tensor* tensor : {&q, &k, &v}) require_axes(*tensor, 3, "[batch, sequence, heads x size]");
  size_ = value_size_ = head_size(q, settings.heads + (k ? 0 : 2 * settings.kv_heads));
  const int64_t batch = q.shape[0], keys = (k ? k : q).shape[1];
  if (k) {
    k.require_shape({batch, keys, size_ * settings.kv_heads}, "a key tensor");
    v.require_shape({batch, keys, v.shape[2]}, "a value tensor");
    value_size_ = head_size(v, settings.kv_heads);
    element_count({settings.heads, value_size_});  // fails on an absurd size
  }
  check_mask(bias, blanks);
  if (!bias) {
    spans.require_shape({batch, 1, q.shape[1], 3}, "a span table");
    return;
  }
  const Shape scores{batch, settings.heads, q.shape[1], keys};
  for (int axis = 0; axis < 4; ++axis) {
    if (bias.shape[axis] == 1 || bias.shape[axis] == scores[axis]) continue;
    fail("Bias has shape %s, which does not broadcast to %s.", describe(bias.shape).c_str(), describe(scores).c_str());
  }
  spans.require_shape({bias.shape[0], bias.shape[1], bias.shape[2], 3}, "the summary");
}

}  // namespace ort_ops::attention
