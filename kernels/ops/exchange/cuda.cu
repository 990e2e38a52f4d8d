#include "ops/exchange/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/pack.cuh"
#include "primitives/cuda/tensor_list.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kCopyThreads = 256, kCopyTurns = 4, kCopyBlockBytes = kCopyThreads * kCopyTurns * sizeof(int4);

using CopyList = TensorList<exchange::Copy, kCopyBlockBytes>;

__global__ void __launch_bounds__(kCopyThreads) copy_blocks(const __grid_constant__ CopyList list) {
  int64_t begin;
  const exchange::Copy copy = list.mine(begin);
  const auto* source = reinterpret_cast<const int*>(copy.source + begin);
  auto* target = reinterpret_cast<int*>(copy.target + begin);
  const int bytes = lesser(copy.size - begin, kCopyBlockBytes);
  if (bytes == kCopyBlockBytes && is_aligned(source) && is_aligned(target)) {
    int4 held[kCopyTurns];
#pragma unroll
    for (int turn = 0; turn < kCopyTurns; ++turn) {
      held[turn] = reinterpret_cast<const int4*>(source)[turn * kCopyThreads + threadIdx.x];
    }
#pragma unroll
    for (int turn = 0; turn < kCopyTurns; ++turn) {
      reinterpret_cast<int4*>(target)[turn * kCopyThreads + threadIdx.x] = held[turn];
    }
  } else {
    for (int at = threadIdx.x; at < bytes / 4; at += kCopyThreads) target[at] = source[at];
  }
}

}  // namespace
}  // namespace cuda

void copy_all(Cuda& call, const std::vector<exchange::Copy>& copies) {
  using namespace cuda;
  CopyList::for_each(copies,
                     [&](const CopyList& list) { call.launch(copy_blocks, list.blocks(), kCopyThreads, list); });
}

static const UntypedRegistration<Cuda, exchange::Send> send;
static const UntypedRegistration<Cuda, exchange::Receive> receive;

}  // namespace ort_ops
