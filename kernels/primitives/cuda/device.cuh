// A call on CUDA: the node's stream, and memory that is ordered on it.
#pragma once

#include <cuda_runtime.h>

#include "plugin/call.h"
#include "primitives/integers.h"

namespace ort_ops {

class Cuda final : public Call {
 public:
  static constexpr const char* kProvider = "CUDAExecutionProvider";
  static constexpr bool kIsHost = false;

  Cuda(const Node& node, OrtKernelContext* context);

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, const Arguments&... arguments) {
    launch_with_shared(kernel, blocks, threads, 0, arguments...);
  }

  // With dynamic shared memory, which may exceed the default limit.
  template <class... Parameters, class... Arguments>
  void launch_with_shared(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
                          const Arguments&... arguments) {
    launch_exactly<std::remove_const_t<Parameters>...>(reinterpret_cast<const void*>(kernel), blocks, threads,
                                                       shared_bytes, arguments...);
  }

  cudaStream_t stream() const { return stream_; }
  bool is_capturing() const;
  // Later work goes to this stream, which the caller must order with the node's. Scratch stays tied to the node's.
  void switch_to(cudaStream_t stream) { stream_ = stream; }
  static void check_cuda(cudaError_t error);

  static int device();
  static int processors() { return attribute(cudaDevAttrMultiProcessorCount); }
  static int generation() { return attribute(cudaDevAttrComputeCapabilityMajor); }

  template <class Kernel>
  static int blocks_per_processor(Kernel kernel, int threads) {
    int blocks = 0;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0));
    return blocks;
  }

  template <class T>
  void fill_zeros(T* data, int64_t count) {
    if (count > 0) check_cuda(cudaMemsetAsync(data, 0, count * sizeof(T), stream_));
  }

  template <class T>
  void copy(const T* from, int64_t count, T* to) {
    check_cuda(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDeviceToDevice, stream_));
  }

  // Waits for the stream, and so rules out CUDA graphs. The copy is valid until the next one.
  const int64_t* read_back(const int64_t* data, int64_t count);

 private:
  static int attribute(cudaDeviceAttr which);
  void* allocate(size_t bytes) override;
  void launch_erased(const void* kernel, int64_t blocks, int threads, int shared_bytes, void** arguments);

  template <class... Parameters>
  void launch_exactly(const void* kernel, int64_t blocks, int threads, int shared_bytes, Parameters... parameters) {
    void* addresses[] = {&parameters...};
    launch_erased(kernel, blocks, threads, shared_bytes, addresses);
  }

  cudaStream_t stream_ = nullptr;
  std::vector<int64_t> read_back_;
};

}  // namespace ort_ops
