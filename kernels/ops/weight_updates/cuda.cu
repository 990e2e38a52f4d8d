#include "ops/weight_updates/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/pack.cuh"
#include "primitives/cuda/tensor_list.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kUpdateThreads = 256, kUpdateBlockSize = 2048;

template <class Rule, class T>
using UpdateList = TensorList<Updated<T, Rule::kStates>, kUpdateBlockSize>;

// Pack's own loads would not do: they take memory to be read-only.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Run {
  T values[kSize];
};

template <int kSize, class Rule, class T>
__device__ __forceinline__ void update_run(const Rule& rule, const Updated<T, Rule::kStates>& tensor, int64_t at) {
  using Items = Run<T, kSize>;
  const Items gradient = *reinterpret_cast<const Items*>(tensor.gradient + at);
  Items states[Rule::kStates];
#pragma unroll
  for (int state = 0; state < Rule::kStates; ++state) {
    states[state] = *reinterpret_cast<const Items*>(tensor.before[state] + at);
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    Wide<T> values[Rule::kStates];
#pragma unroll
    for (int state = 0; state < Rule::kStates; ++state) values[state] = widen(states[state].values[i]);
    rule(values, widen(gradient.values[i]));
#pragma unroll
    for (int state = 0; state < Rule::kStates; ++state) states[state].values[i] = narrow<T>(values[state]);
  }
#pragma unroll
  for (int state = 0; state < Rule::kStates; ++state)
    *reinterpret_cast<Items*>(tensor.after[state] + at) = states[state];
}

template <class Rule, class T>
__global__ void __launch_bounds__(kUpdateThreads) update_weights(const __grid_constant__ UpdateList<Rule, T> list) {
  int64_t begin;
  const auto tensor = list.mine(begin);
  const int64_t end = lesser(begin + kUpdateBlockSize, tensor.size);
  bool aligned = is_aligned(tensor.gradient);
#pragma unroll
  for (int state = 0; state < Rule::kStates; ++state) {
    aligned &= is_aligned(tensor.before[state]) && is_aligned(tensor.after[state]);
    if (tensor.scalars[0] != 0 || tensor.before[state] == tensor.after[state]) continue;
#pragma unroll 1
    for (int64_t at = begin + threadIdx.x; at < end; at += kUpdateThreads)
      tensor.after[state][at] = tensor.before[state][at];
  }
  if (tensor.scalars[0] == 0) return;
  const Rule rule(tensor.scalars);
  if constexpr (sizeof(T) == 4) {  // the type that steps keep their state in
    if (aligned) {
      const int64_t whole = end - end % 4;
#pragma unroll 1
      for (int64_t at = begin + threadIdx.x * 4; at < whole; at += kUpdateThreads * 4) update_run<4>(rule, tensor, at);
      begin = whole;
    }
  }
#pragma unroll 1
  for (int64_t at = begin + threadIdx.x; at < end; at += kUpdateThreads) update_run<1>(rule, tensor, at);
}

}  // namespace
}  // namespace cuda

template <class Rule, class T>
void update_all(Cuda& call, const Updates<Rule, T>& tensors) {
  using namespace cuda;
  UpdateList<Rule, T>::for_each(tensors, [&](const UpdateList<Rule, T>& list) {
    call.launch(update_weights<Rule, T>, list.blocks(), kUpdateThreads, list);
  });
}

static const Registration<Cuda, WeightUpdate<SgdRule>, WeightUpdate<MomentumRule>, WeightUpdate<AdamRule>> registration;

}  // namespace ort_ops
