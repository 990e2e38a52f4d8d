// A second stream for one call, so that two kernels which each leave processors idle can share the GPU.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "primitives/cuda/device.cuh"

namespace ort_ops::cuda {

// Work on it follows what the call's stream holds so far. The call's stream waits for it when this is destroyed.
class SideStream {
 public:
  explicit SideStream(cudaStream_t main) : main_(main), lane_(lane_of(main)), lock_(lane_.mutex) {
    if (!lane_.stream) Cuda::check_cuda(cudaStreamCreateWithFlags(&lane_.stream, cudaStreamNonBlocking));
    if (!lane_.event) Cuda::check_cuda(cudaEventCreateWithFlags(&lane_.event, cudaEventDisableTiming));
    Cuda::check_cuda(order(main_, lane_.stream));
  }

  ~SideStream() { order(lane_.stream, main_); }

  cudaStream_t get() const { return lane_.stream; }

 private:
  struct Lane {
    std::mutex mutex;
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
  };

  // Each stream has a partner of its own, because a capture takes in both until it ends.
  static Lane& lane_of(cudaStream_t main) {
    static std::mutex mutex;
    static auto& lanes = *new std::map<std::pair<int, cudaStream_t>, Lane>;
    const int device = Cuda::device();
    const std::lock_guard lock(mutex);
    return lanes[{device, main}];
  }

  cudaError_t order(cudaStream_t first, cudaStream_t second) const {
    const cudaError_t error = cudaEventRecord(lane_.event, first);
    return error != cudaSuccess ? error : cudaStreamWaitEvent(second, lane_.event);
  }

  cudaStream_t main_;
  Lane& lane_;
  std::lock_guard<std::mutex> lock_;
};

// Starts those of two pieces of work that are wanted. The call may launch nothing afterwards.
template <class First, class Second>
void side_by_side(Cuda& call, bool wants_first, const First& first, bool wants_second, const Second& second) {
  std::optional<SideStream> side;
  if (wants_first && wants_second) side.emplace(call.stream());
  if (wants_first) first();
  if (side) call.switch_to(side->get());
  if (wants_second) second();
}

}  // namespace ort_ops::cuda
