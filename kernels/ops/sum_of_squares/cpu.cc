#include <numeric>

#include "ops/sum_of_squares/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/isa.h"
#include "primitives/cpu/pieces.h"

namespace ort_ops {

template <class T>
double sum_piece(const T* values, int64_t count) {
  constexpr int kLanes = 16;
  double sums[kLanes] = {};
  const auto add = [&](int lane, double value) { sums[lane] += value * value; };
  const int64_t whole = count - count % kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) add(lane, widen(values[first + lane]));
  }
  double rest = 0;
  for (int64_t i = whole; i < count; ++i) rest += double{widen(values[i])} * widen(values[i]);
  return std::accumulate(sums, sums + kLanes, rest);
}

template <class T>
void sum_squares(Cpu& call, const std::vector<Squared<T>>& tensors) {
  const std::vector<cpu::Piece> pieces = cpu::cut_into_pieces(tensors);
  std::vector<double> parts(pieces.size());
  cpu::for_each_piece(call, pieces, [&](int64_t index) {
    const cpu::Piece piece = pieces[index];
    cpu::vectorized(
        [&] { parts[index] = sum_piece(tensors[piece.tensor].values + piece.begin, piece.end - piece.begin); });
  });
  for (const Squared<T>& tensor : tensors) *tensor.sum = 0;
  for (size_t index = 0; index < pieces.size(); ++index) *tensors[pieces[index].tensor].sum += parts[index];
}

static const Registration<Cpu, SumOfSquares> registration;

}  // namespace ort_ops
