// Float32 stand-ins for the tensors of a half-precision problem on the CPU.
#pragma once

#include "ops/attention/problem.h"
#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"

namespace ort_ops::attention {

struct WideCopies {
  template <class T>
  Heads<float> like(const Heads<T>& tensor, int64_t heads) const {
    const int64_t width = heads * tensor.size;
    return {tensor.data ? call.scratch<float>(batch * tensor.length * width) : nullptr, tensor.length, width,
            tensor.size};
  }

  template <class T>
  Heads<const float> of(const Heads<const T>& tensor, int64_t heads) const {
    const Heads<float> copy = like(tensor, heads);
    for_chunks(copy, [&](int64_t row, int64_t column, int count) {
      cpu::widen_chunk(tensor.at(0, 0, row) + column, count, copy.at(0, 0, row) + column);
    });
    return {copy.data, copy.length, copy.stride, copy.size};
  }

  template <class T>
  Problem<float> of(const Problem<T>& p) const {
    return {p, of(p.q, p.heads), of(p.k, p.kv_heads()), of(p.v, p.kv_heads())};
  }

  template <class T>
  void write_back(const Heads<float>& copy, const Heads<T>& tensor) const {
    for_chunks(copy, [&](int64_t row, int64_t column, int count) {
      cpu::write(copy.at(0, 0, row) + column, count, tensor.at(0, 0, row) + column, false);
    });
  }

  template <class Body>
  void for_chunks(const Heads<float>& copy, const Body& body) const {
    if (!copy.data) return;
    call.parallel_for(batch * copy.length, copy.stride + 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t column = 0; column < copy.stride; column += cpu::kChunkSize) {
          body(row, column, lesser(copy.stride - column, cpu::kChunkSize));
        }
      }
    });
  }

  Cpu& call;
  int64_t batch;
};

}  // namespace ort_ops::attention
