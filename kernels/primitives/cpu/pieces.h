// Shares out the elements of many tensors among threads.
#pragma once

#include "primitives/cpu/device.h"

namespace ort_ops::cpu {

struct Piece {
  size_t tensor;
  int64_t begin, end;
};

// In order, and the same for any number of threads. Each tensor has a `size`.
template <class Tensors>
std::vector<Piece> cut_into_pieces(const Tensors& tensors) {
  std::vector<Piece> pieces;
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (int64_t begin = 0; begin < tensors[index].size; begin += Cpu::kTaskSize) {
      pieces.push_back({index, begin, lesser(begin + Cpu::kTaskSize, tensors[index].size)});
    }
  }
  return pieces;
}

// Calls `body(index)` for each piece.
template <class Body>
void for_each_piece(Cpu& call, const std::vector<Piece>& pieces, const Body& body) {
  int64_t total = 0;
  for (const Piece& piece : pieces) total += piece.end - piece.begin;
  call.parallel_for(pieces.size(), total > Cpu::kTaskSize ? Cpu::kTaskSize : 1, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) body(index);
  });
}

}  // namespace ort_ops::cpu
