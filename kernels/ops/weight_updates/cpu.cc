#include "ops/weight_updates/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/isa.h"
#include "primitives/cpu/pieces.h"

namespace ort_ops {

template <class Rule, class T>
void update_piece(const Updated<T, Rule::kStates> tensor, int64_t begin, int64_t end) {
  constexpr int kStates = Rule::kStates;
  if (tensor.scalars[0] == 0) {
    for (int state = 0; state < kStates; ++state) {
      memmove(tensor.after[state] + begin, tensor.before[state] + begin, (end - begin) * sizeof(T));
    }
    return;
  }
  const Rule rule(tensor.scalars);
  // An output may be its input, but no element depends on another.
#pragma GCC ivdep
  for (int64_t i = begin; i < end; ++i) {
    Wide<T> values[kStates];
    for (int state = 0; state < kStates; ++state) values[state] = widen(tensor.before[state][i]);
    rule(values, widen(tensor.gradient[i]));
    for (int state = 0; state < kStates; ++state) tensor.after[state][i] = narrow<T>(values[state]);
  }
}

template <class Rule, class T>
void update_all(Cpu& call, const Updates<Rule, T>& tensors) {
  const std::vector<cpu::Piece> pieces = cpu::cut_into_pieces(tensors);
  cpu::for_each_piece(call, pieces, [&](int64_t index) {
    const cpu::Piece piece = pieces[index];
    const auto loop = [&] { update_piece<Rule>(tensors[piece.tensor], piece.begin, piece.end); };
    if constexpr (sizeof(T) == 2) {
      loop();  // a step keeps its state in float32 or wider
    } else {
      cpu::vectorized(loop);
    }
  });
}

static const Registration<Cpu, WeightUpdate<SgdRule>, WeightUpdate<MomentumRule>, WeightUpdate<AdamRule>> registration;

}  // namespace ort_ops
