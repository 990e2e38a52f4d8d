#include "ops/dequantise/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/chunks.h"
#include "primitives/cpu/device.h"
#include "primitives/cpu/isa.h"

namespace ort_ops {
namespace {

// `first` is a whole number of bytes into the block.
template <int kBits, class A>
void unpack(const uint8_t* __restrict levels, int64_t first, int count, A zero, A scale, A* __restrict out) {
  constexpr int kPerByte = 8 / kBits;
  const uint8_t* bytes = levels + first / kPerByte;
  const int whole = count / kPerByte;
  for (int i = 0; i < whole; ++i) {
    for (int k = 0; k < kPerByte; ++k) out[i * kPerByte + k] = (A(field_of(bytes + i, k, kBits)) - zero) * scale;
  }
  for (int i = whole * kPerByte; i < count; ++i) out[i] = (A(field_of(bytes, i, kBits)) - zero) * scale;
}

// `count` numbers of a row, from `column` on.
template <int kBits, class A>
void unpack_chunk(const QuantisedMatrix<A>& matrix, int64_t row, int64_t column, int count, A* out) {
  cpu::vectorized([&] {
    int64_t block = column / matrix.block_size, first = column % matrix.block_size;
    for (int done = 0, length; done < count; done += length, ++block, first = 0) {
      length = lesser(matrix.block_size - first, count - done);
      unpack<kBits>(matrix.levels_of(row, block), first, length, matrix.zero(row, block), matrix.scale(row, block),
                    out + done);
    }
  });
}

}  // namespace

template <class T>
void dequantise(Cpu& call, const QuantisedMatrix<Wide<T>>& matrix, T* out) {
  using A = Wide<T>;
  const auto fill = matrix.bits == 2 ? unpack_chunk<2, A> : matrix.bits == 4 ? unpack_chunk<4, A> : unpack_chunk<8, A>;
  call.parallel_for(matrix.rows, matrix.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < matrix.width; column += cpu::kChunkSize) {
        const int count = lesser(matrix.width - column, cpu::kChunkSize);
        T* to = out + row * matrix.width + column;
        if constexpr (std::is_same_v<T, A>) {
          fill(matrix, row, column, count, to);
        } else {
          cpu::Chunk<A> chunk;
          fill(matrix, row, column, count, chunk.values);
          cpu::write(chunk.values, count, to, false);
        }
      }
    }
  });
}

static const Registration<Cpu, Dequantise> registration;

}  // namespace ort_ops
