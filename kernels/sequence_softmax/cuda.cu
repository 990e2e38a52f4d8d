// Both kernels keep a run in registers, which frees its place in the tile for what each piece needs to remember.
#include "common/cuda/segment_reduce.cuh"
#include "common/registry.h"
#include "sequence_softmax/math.h"
#include "sequence_softmax/operator.h"

namespace ort_ops {
namespace cuda {
namespace {

template <class A>
struct Softmax {
  static constexpr int kInputs = 1, kRows = kRunRows<A>, kBlocks = 3;
  static constexpr bool kRewrites = true;
  using Tile = cuda::Tile<A, kRows>;
  using Summary = PowerSum<A>;

  struct Memory {
    A powers[kRows];
    A head_maximum, tail_maximum;
  };

  const void* inputs[kInputs];
  void* out;

  // Each piece is shifted by its own maximum, and leaves its sum in its last row.
  __device__ Memory summarise(const Tile&, Run<A, kRows> run, Pieces<Summary>& pieces) const {
    Memory memory;
    A maximum = 0, sum = 0;
    run = run.afresh();
#pragma unroll
    for (int i = kRows - 1; i >= 0; --i) {
      memory.powers[i] = run[i];
      maximum = fmax(memory.powers[i], run.piece_ends_at(i) ? kLowest<A> : maximum);
      run[i] = maximum;
    }
    memory.head_maximum = maximum;
    run = run.afresh();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i > 0 && run.piece_starts_at(i)) maximum = static_cast<volatile A&>(run[i]), sum = 0;
      memory.powers[i] = exp_nonpositive(memory.powers[i] - maximum);
      run[i] = sum += memory.powers[i];
    }
    memory.tail_maximum = maximum;
    pieces = {{memory.head_maximum, run[run.head_end()]}, {maximum, sum}};
    return memory;
  }

  __device__ void finish(const Tile&, Run<A, kRows> run, const Memory& memory, Pieces<Summary> wholes) const {
    run[run.head_end()] = wholes.head.sum * reciprocal(exp_nonpositive(memory.head_maximum - wholes.head.maximum));
    A scale = reciprocal(wholes.tail.sum) * exp_nonpositive(memory.tail_maximum - wholes.tail.maximum);
    run = run.afresh();
#pragma unroll
    for (int i = kRows - 1; i >= 0; --i) {
      if (i < kRows - 1 && run.piece_ends_at(i)) scale = reciprocal(run[i]);
      run[i] = memory.powers[i] * scale;
    }
  }

  __device__ void write(const Tile& tile, bool) const { store_tile(tile, out); }
};

// The inputs are Out and dOut.
template <class A>
struct SoftmaxGradient {
  static constexpr int kInputs = 2, kRows = kRunRows<A, kInputs>, kBlocks = 3;
  static constexpr bool kRewrites = true;
  using Tile = cuda::Tile<A, kRows>;
  using Summary = Total<A>;

  struct Memory {
    A shares[kRows];
  };

  const void* inputs[kInputs];
  void* dx;

  __device__ Memory summarise(const Tile& tile, Run<A, kRows> run, Pieces<Summary>& pieces) const {
    Memory memory;
    A sum = 0;
    run = run.afresh();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      memory.shares[i] = run[i];
      run[i] = sum = (run.piece_starts_at(i) ? 0 : sum) + memory.shares[i] * (&run[i])[tile.size()];
    }
    pieces = {{run[run.head_end()]}, {sum}};
    return memory;
  }

  __device__ void finish(const Tile& tile, Run<A, kRows> run, const Memory& memory,
                         Pieces<Summary> wholes) const {
    run[run.head_end()] = wholes.head.value;
    A mean = wholes.tail.value;
    run = run.afresh();
#pragma unroll
    for (int i = kRows - 1; i >= 0; --i) {
      if (i < kRows - 1 && run.piece_ends_at(i)) mean = run[i];
      run[i] = memory.shares[i] * ((&run[i])[tile.size()] - mean);
    }
  }

  __device__ void write(const Tile& tile, bool) const { store_tile(tile, dx); }
};

}  // namespace
}  // namespace cuda

template <class T>
void segment_softmax(Cuda& call, const Segments& segments, const T* x, T* out) {
  cuda::reduce_segments<T>(call, segments, cuda::Softmax<Wide<T>>{{x}, out}, {x, out});
}

template <class T>
void segment_softmax_gradient(Cuda& call, const Segments& segments, const T* d_out, const T* out, T* dx) {
  cuda::reduce_segments<T>(call, segments, cuda::SoftmaxGradient<Wide<T>>{{out, d_out}, dx}, {out, d_out, dx});
}

static const Registration<Cuda, SequenceSoftmax, SequenceSoftmaxGrad> registration;

}  // namespace ort_ops
