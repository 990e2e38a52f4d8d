// Both kernels keep a run in registers, which frees its place in the tile for what each piece needs to remember.
#include "ops/sequence_softmax/math.h"
#include "ops/sequence_softmax/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/segment_rewrite.cuh"

namespace ort_ops {
namespace cuda::ragged {
namespace {

template <class A>
struct Softmax {
  static constexpr int kInputs = 1, kRows = kRunRows<A>, kRegisters = sizeof(A) == 8 ? 96 : 64;
  static constexpr bool kIsSparse = false;
  using Tile = ragged::Tile<A, kRows>;
  using Summary = PowerSum<A>;

  struct Memory {
    A powers[kRows];
    A head_maximum, tail_maximum;
  };

  const void* inputs[kInputs];
  void* out;

  // Each piece is shifted by its own maximum, and leaves its sum in its last row.
  __device__ Memory summarise(const Tile&, const Run<A, kRows>& run, Pieces<Summary>& pieces) const {
    Memory memory;
    A maximum = 0, sum = 0;
    run.up([&](int row, A score, A& slot, bool, bool last) {
      memory.powers[row] = score;
      slot = maximum = fmax(score, last ? kLowest<A> : maximum);
    });
    memory.head_maximum = maximum;
    run.down([&](int row, A old, A& slot, bool first, bool) {
      if (first && row > 0) maximum = old, sum = 0;
      memory.powers[row] = exp_nonpositive(memory.powers[row] - maximum);
      slot = sum += memory.powers[row];
    });
    memory.tail_maximum = maximum;
    pieces = {{memory.head_maximum, run[run.head_end()]}, {maximum, sum}};
    return memory;
  }

  __device__ void finish(const Tile&, const Run<A, kRows>& run, const Memory& memory, Pieces<Summary> wholes) const {
    run[run.head_end()] = wholes.head.sum * reciprocal(exp_nonpositive(memory.head_maximum - wholes.head.maximum));
    A scale = reciprocal(wholes.tail.sum) * exp_nonpositive(memory.tail_maximum - wholes.tail.maximum);
    run.up([&](int row, A sum, A& slot, bool, bool last) {
      if (last && row < kRows - 1) scale = reciprocal(sum);
      slot = memory.powers[row] * scale;
    });
  }
};

// The inputs are Out and dOut.
template <class A>
struct SoftmaxGradient {
  static constexpr int kInputs = 2, kRows = kRunRows<A, kInputs>, kRegisters = sizeof(A) == 8 ? 96 : 64;
  static constexpr bool kIsSparse = false;
  using Tile = ragged::Tile<A, kRows>;
  using Summary = PartialSum<A>;

  struct Memory {
    A shares[kRows], slopes[kRows];
  };

  const void* inputs[kInputs];
  void* out;

  __device__ Memory summarise(const Tile& tile, const Run<A, kRows>& run, Pieces<Summary>& pieces) const {
    Memory memory;
    A sum = 0;
    run.down(
        [&](int row, A, A& slot, bool, bool) { memory.shares[row] = slot, memory.slopes[row] = (&slot)[tile.size()]; });
    run.down([&](int row, A, A& slot, bool first, bool) {
      slot = sum = (first ? 0 : sum) + memory.shares[row] * memory.slopes[row];
    });
    pieces = {{run[run.head_end()]}, {sum}};
    return memory;
  }

  __device__ void finish(const Tile&, const Run<A, kRows>& run, const Memory& memory, Pieces<Summary> wholes) const {
    run[run.head_end()] = wholes.head.value;
    A mean = wholes.tail.value;
    run.up([&](int row, A sum, A& slot, bool, bool last) {
      if (last && row < kRows - 1) mean = sum;
      slot = memory.shares[row] * (memory.slopes[row] - mean);
    });
  }
};

}  // namespace
}  // namespace cuda::ragged

template <class T>
void segment_softmax(Cuda& call, const Segments& segments, const T* x, T* out) {
  cuda::ragged::rewrite_segments<T>(call, segments, cuda::ragged::Softmax<Wide<T>>{{x}, out}, {x, out});
}

template <class T>
void segment_softmax_gradient(Cuda& call, const Segments& segments, const T* d_out, const T* out, T* dx) {
  cuda::ragged::rewrite_segments<T>(call, segments, cuda::ragged::SoftmaxGradient<Wide<T>>{{out, d_out}, dx},
                                    {out, d_out, dx});
}

static const Registration<Cuda, SequenceSoftmax, SequenceSoftmaxGrad> registration;

}  // namespace ort_ops
