#include "primitives/cuda/device.cuh"

#include <map>
#include <mutex>

namespace ort_ops {
namespace {

// A kernel's limit holds for all threads that use the device, so it only ever grows: a lower one could come between
// another thread's request and its launch.
void allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  static auto& limits = *new std::map<std::pair<int, const void*>, int>;
  const int device = Cuda::device();
  const std::lock_guard lock(mutex);
  int& limit = limits[{device, kernel}];
  if (bytes <= limit) return;
  Cuda::check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

}  // namespace

Cuda::Cuda(const Node& node, OrtKernelContext* context) : Call(node, context) {
  void* stream = nullptr;
  check(api_, api_.KernelContext_GetGPUComputeStream(context_, &stream));
  stream_ = static_cast<cudaStream_t>(stream);
}

void Cuda::check_cuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(error));
}

int Cuda::device() {
  int number = 0;
  check_cuda(cudaGetDevice(&number));
  return number;
}

int Cuda::attribute(cudaDeviceAttr which) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, device()));
  return value;
}

bool Cuda::is_capturing() const {
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream_, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

// An arena's scratch is tied to the stream: once freed, other streams cannot have it until our kernels are done.
void* Cuda::allocate(size_t bytes) {
  ort::Allocator* allocator = node_.allocator.get();
  const OrtMemoryInfo* device = nullptr;
  ort::AllocatorType type;
  check(api_, api_.AllocatorGetInfo(allocator, &device));
  check(api_, api_.MemoryInfoGetType(device, &type));
  void* memory = nullptr;
  if (type == ort::AllocatorType::kDevice) {
    check(api_, api_.AllocatorAlloc(allocator, bytes, &memory));
  } else if (allocator->version >= ort::kStreamsVersion) {  // a node's allocator has the runtime's version
    OrtSyncStream* stream = nullptr;
    check(api_, api_.KernelContext_GetSyncStream(context_, &stream));
    memory = allocator->AllocOnStream(allocator, bytes, stream);
  } else {
    // This way aborts the process when memory runs out, where a plain allocation reports it.
    constexpr size_t kWorthChecking = size_t{64} << 20;
    size_t free = bytes, total = 0;
    if (bytes >= kWorthChecking) check_cuda(cudaMemGetInfo(&free, &total));
    if (bytes > free) check(api_, api_.AllocatorAlloc(allocator, bytes, &memory));
    if (memory) check(api_, api_.AllocatorFree(allocator, memory));
    check(api_, api_.KernelContext_GetScratchBuffer(context_, device, bytes, &memory));
  }
  return memory;
}

void Cuda::launch_erased(const void* kernel, int64_t blocks, int threads, int shared_bytes, void** arguments) {
  if (blocks > INT32_MAX) fail("The tensors are too large for one CUDA launch.");
  if (shared_bytes > 32 * 1024) allow_shared_bytes(kernel, shared_bytes);
  check_cuda(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, shared_bytes, stream_));
}

const int64_t* Cuda::read_back(const int64_t* data, int64_t count) {
  if (is_capturing()) fail("The output's size has to be read from the GPU, which a CUDA graph cannot do.");
  read_back_.resize(count);
  check_cuda(cudaMemcpyAsync(read_back_.data(), data, count * sizeof(int64_t), cudaMemcpyDeviceToHost, stream_));
  check_cuda(cudaStreamSynchronize(stream_));
  return read_back_.data();
}

}  // namespace ort_ops
