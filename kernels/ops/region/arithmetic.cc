#include "ops/region/arithmetic.h"

#include "ops/region/functions.h"
#include "primitives/cpu/isa.h"

namespace ort_ops::region {
namespace {

template <class Result, class Function, class... Operands>
void map(int count, void* result, Function function, const Operands*... operands) {
  const auto loop = [=] {
    Result* __restrict out = static_cast<Result*>(result);
#pragma GCC ivdep
#pragma GCC unroll 2
    for (int i = 0; i < count; ++i) out[i] = function(operands[i]...);
  };
  // Only float32 is common enough to be compiled three times.
  if constexpr ((std::is_same_v<Operands, float> && ...)) return cpu::widely_vectorized(loop);
  loop();
}

template <class Visit>
void with_function(Op op, const Visit& visit) {
  if (op == Op::kAdd) return visit([](float a, float b) { return a + b; });
  op == Op::kSubtract ? visit([](float a, float b) { return a - b; }) : visit([](float a, float b) { return a * b; });
}

// A pass over the registers costs more than its arithmetic.
void compute_two(const Instruction& instruction, const void* const* registers, void* result, int count) {
  const auto operand = [&](int place) { return static_cast<const float*>(registers[instruction.operands[place]]); };
  const Op first = Op(instruction.detail & 0xFF), second = Op(instruction.detail >> 8);
  if (instruction.op == Op::kChoose) {
    const auto choose = [&](auto function) {
      map<float>(count, result, function, operand(0), operand(1), operand(2), operand(3));
    };
    if (first == Op::kLess) return choose([](float a, float b, float yes, float no) { return a < b ? yes : no; });
    return choose([](float a, float b, float yes, float no) { return a <= b ? yes : no; });
  }
  with_function(first, [&](auto inner) {
    with_function(second, [&](auto outer) {
      map<float>(
          count, result, [=](float a, float b, float c) { return outer(inner(a, b), c); }, operand(0), operand(1),
          operand(2));
    });
  });
}

template <class A>
void compute_in(const Instruction& instruction, const void* const* registers, void* result, int count) {
  using W = Wrapping<A>;
  const auto operand = [&](int place) { return static_cast<const A*>(registers[instruction.operands[place]]); };
  const auto unary = [&](auto function) { map<A>(count, result, function, operand(0)); };
  const auto binary = [&](auto function) { map<A>(count, result, function, operand(0), operand(1)); };
  const auto test = [&](auto function) { map<float>(count, result, function, operand(0), operand(1)); };
  switch (instruction.op) {
    case Op::kConvert:
      return with_computed_type(instruction.detail, [&](auto to) {
        map<decltype(to)>(count, result, [](A x) { return converted<decltype(to)>(x); }, operand(0));
      });
    case Op::kRoundTo:
      return with_stored_type<A>(ElementType(instruction.detail), [&](auto held) {
        unary([](A x) { return converted<A>(converted<decltype(held)>(x)); });
      });
    case Op::kWhere: {
      const auto* condition = static_cast<const float*>(registers[instruction.operands[0]]);
      return map<A>(count, result, [](float c, A a, A b) { return c != 0 ? a : b; }, condition, operand(1), operand(2));
    }
      // clang-format off
    case Op::kAdd: return binary([](A a, A b) { return W(a) + W(b); });
    case Op::kSubtract: return binary([](A a, A b) { return W(a) - W(b); });
    case Op::kMultiply: return binary([](A a, A b) { return W(a) * W(b); });
    case Op::kMaximum: return binary([](A a, A b) { return maximum(a, b); });
    case Op::kMinimum: return binary([](A a, A b) { return minimum(a, b); });
    case Op::kLess: return test([](A a, A b) { return a < b ? 1.f : 0.f; });
    case Op::kLessEqual: return test([](A a, A b) { return a <= b ? 1.f : 0.f; });
    case Op::kEqual: return test([](A a, A b) { return a == b ? 1.f : 0.f; });
    case Op::kNegative: return unary([](A x) { return -W(x); });
    case Op::kAbsolute: return unary([](A x) { return x < 0 ? -W(x) : W(x) + 0; });
    default: break;
  }
  if constexpr (std::is_integral_v<A>) {
    // A divisor is positive, except in a branch that is not taken.
    if (instruction.op == Op::kDivide) return binary([](A a, A b) { return b > 0 ? a / b : 0; });
    return binary([](A a, A b) { return b > 0 ? a % b + (a % b < 0 ? b : 0) : 0; });
  } else {
    switch (instruction.op) {
      case Op::kDivide: return binary([](A a, A b) { return a / b; });
      case Op::kPower: return binary([](A a, A b) { return std::pow(a, b); });
      case Op::kNormalDistribution: return binary([](A x, A bell) { return normal_distribution(x, bell); });
      case Op::kNot: return unary([](A x) { return 1 - x; });
      case Op::kSqrt: return unary([](A x) { return std::sqrt(x); });
      case Op::kExp: return unary([](A x) { return exp_of(x); });
      case Op::kLog: return unary([](A x) { return log_of(x); });
      case Op::kSigmoid: return unary([](A x) { return sigmoid_of(x); });
      case Op::kTanh: return unary([](A x) { return tanh_of(x); });
      case Op::kErf: return unary([](A x) { return erf_of(x); });
      case Op::kFloor: return unary([](A x) { return std::floor(x); });
      case Op::kRint: return unary([](A x) { return std::rint(x); });
      case Op::kSin: return unary([](A x) { return std::sin(x); });
      default: return unary([](A x) { return std::cos(x); });
    }
    // clang-format on
  }
}

}  // namespace

void compute(const Instruction& instruction, const void* const* registers, void* result, int count) {
  if (instruction.op >= Op::kPair) return compute_two(instruction, registers, result, count);
  with_computed_type(instruction.type, [&](auto a) { compute_in<decltype(a)>(instruction, registers, result, count); });
}

}  // namespace ort_ops::region
