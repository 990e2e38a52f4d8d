// GPU memory that all of a Trainer's sessions share, lent to ONNX Runtime while each is opened.
//
// A pool is one range of addresses, mapped as far as it has ever been used. So it is hardly larger than what was live
// at once, and an address that a CUDA graph holds stays valid. All its users must be on one stream.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "plugin/registry.h"
#include "vendor/driver.cuh"

namespace ort_ops {
namespace {

constexpr size_t kAlignment = 256, kSmallestGrowth = size_t{4} << 20;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

class Pool {
 public:
  explicit Pool(int device) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
    size_t total = 0;
    if (!ORT_OPS_DRIVER(cuMemCreate) || ORT_OPS_DRIVER(cuDeviceTotalMem)(&total, device) ||
        ORT_OPS_DRIVER(cuMemGetAllocationGranularity)(&page_, &properties_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) ||
        ORT_OPS_DRIVER(cuMemAddressReserve)(&base_, round_up(total, page_), 0, 0, 0)) {
      return;
    }
    reserved_ = round_up(total, page_);
  }
  Pool(const Pool&) = delete;

  ~Pool() {
    size_t offset = 0;
    for (size_t bytes : mappings_) ORT_OPS_DRIVER(cuMemUnmap)(base_ + offset, bytes), offset += bytes;
    if (reserved_) ORT_OPS_DRIVER(cuMemAddressFree)(base_, reserved_);
  }

  bool works() const { return reserved_ > 0; }
  bool is_empty() const { return taken_.empty(); }
  size_t mapped() const { return mapped_; }
  uint64_t fingerprint() const { return fingerprint_; }

  // The smallest gap that fits, or else the top. The choice depends only on what is live, so a run repeats its layout.
  void* take(size_t bytes) {
    if (bytes > reserved_) return nullptr;
    bytes = round_up(std::max<size_t>(bytes, 1), kAlignment);
    size_t offset = top_;
    if (const auto best = gaps_by_size_.lower_bound({bytes, 0}); best != gaps_by_size_.end()) {
      const size_t rest = best->first - bytes;
      offset = best->second;
      remove_gap(gaps_.find(offset));
      if (rest) add_gap(offset + bytes, rest);
    } else {
      if (top_ + bytes > mapped_ && !grow(top_ + bytes - mapped_)) return nullptr;
      top_ += bytes;
    }
    taken_[offset] = bytes;
    fingerprint_ ^= mixed(offset, bytes);
    return reinterpret_cast<void*>(base_ + offset);
  }

  void give_back(void* address) {
    const auto block = taken_.find(reinterpret_cast<CUdeviceptr>(address) - base_);
    if (block == taken_.end()) return;
    auto [begin, end] = std::pair{block->first, block->first + block->second};
    fingerprint_ ^= mixed(begin, block->second);
    taken_.erase(block);
    if (const auto after = gaps_.find(end); after != gaps_.end()) end += after->second, remove_gap(after);
    if (auto before = gaps_.lower_bound(begin);
        before != gaps_.begin() && (--before, before->first + before->second == begin)) {
      begin = before->first, remove_gap(before);
    }
    if (end == top_) {
      top_ = begin;
    } else {
      add_gap(begin, end - begin);
    }
  }

 private:
  static uint64_t mixed(uint64_t offset, uint64_t bytes) {
    return (offset + 1) * 0x9E3779B97F4A7C15 ^ bytes * 0xC2B2AE3D27D4EB4F;
  }

  void add_gap(size_t offset, size_t bytes) { gaps_[offset] = bytes, gaps_by_size_.insert({bytes, offset}); }
  void remove_gap(std::map<size_t, size_t>::iterator gap) {
    gaps_by_size_.erase({gap->second, gap->first}), gaps_.erase(gap);
  }

  bool grow(size_t bytes) {
    bytes = round_up(std::max({bytes, kSmallestGrowth, mapped_ / 64}), page_);
    CUmemGenericAllocationHandle memory;
    if (mapped_ + bytes > reserved_ || ORT_OPS_DRIVER(cuMemCreate)(&memory, bytes, &properties_, 0)) return false;
    const bool is_mapped = !ORT_OPS_DRIVER(cuMemMap)(base_ + mapped_, bytes, 0, memory, 0);
    ORT_OPS_DRIVER(cuMemRelease)(memory);  // the mapping keeps it
    if (!is_mapped) return false;
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (ORT_OPS_DRIVER(cuMemSetAccess)(base_ + mapped_, bytes, &access, 1)) {
      ORT_OPS_DRIVER(cuMemUnmap)(base_ + mapped_, bytes);
      return false;
    }
    mappings_.push_back(bytes);
    mapped_ += bytes;
    return true;
  }

  CUmemAllocationProp properties_{};
  CUdeviceptr base_ = 0;
  size_t page_ = 1, reserved_ = 0, mapped_ = 0, top_ = 0;
  uint64_t fingerprint_ = 0;
  std::vector<size_t> mappings_;
  std::map<size_t, size_t> taken_, gaps_;  // sizes by offset
  std::set<std::pair<size_t, size_t>> gaps_by_size_;
};

// Never destroyed, since a session may outlive its Trainer; the pool goes when it is closed and all memory is back.
struct SharedAllocator : ort::Allocator {
  const ort::Api* api = latest_runtime();
  OrtMemoryInfo* info = nullptr;
  std::mutex mutex;
  std::unique_ptr<Pool> pool;
  bool closed = false;

  void release_if_unused() {
    if (closed && pool && pool->is_empty()) pool.reset();
  }

  // ONNX Runtime does not look for null, but reports what an allocator throws.
  static void* allocate(ort::Allocator* base, size_t bytes) {
    auto& self = *static_cast<SharedAllocator*>(base);
    const std::lock_guard lock(self.mutex);
    void* memory = self.pool && bytes ? self.pool->take(bytes) : nullptr;
    if (bytes && !memory) throw std::runtime_error("The GPU is out of memory.");
    return memory;
  }

  static void free(ort::Allocator* base, void* memory) {
    auto& self = *static_cast<SharedAllocator*>(base);
    const std::lock_guard lock(self.mutex);
    if (self.pool) self.pool->give_back(memory);
    self.release_if_unused();
  }

  bool succeeded(OrtStatus* status) const {
    if (status) api->ReleaseStatus(status);
    return !status;
  }
};

SharedAllocator& shared(void* handle) { return *static_cast<SharedAllocator*>(handle); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Null if the device cannot map memory this way, or no runtime has loaded this library.
void* OrtOpsPoolOpen(int device) {
  auto self = std::make_unique<SharedAllocator>();
  self->pool = std::make_unique<Pool>(device);
  if (!self->api || !self->pool->works() ||
      !self->succeeded(self->api->CreateMemoryInfo("Cuda", ort::AllocatorType::kDevice, device,
                                                   ort::MemoryType::kDefault, &self->info))) {
    return nullptr;
  }
  self->version = ort::kApiVersion;
  self->Alloc = self->Reserve = SharedAllocator::allocate;
  self->Free = SharedAllocator::free;
  self->Info = [](const ort::Allocator* base) -> const OrtMemoryInfo* {
    return static_cast<const SharedAllocator*>(base)->info;
  };
  return self.release();
}

void OrtOpsPoolClose(void* handle) {
  const std::lock_guard lock(shared(handle).mutex);
  shared(handle).closed = true;
  shared(handle).release_if_unused();
}

// While it is lent, a session that asks for the environment's allocators gets this one, and keeps it.
bool OrtOpsPoolLend(void* handle, bool lent) {
  SharedAllocator& self = shared(handle);
  OrtEnv* environment = nullptr;  // a process has only one
  if (!self.succeeded(self.api->CreateEnv(ort::LoggingLevel::kWarning, "", &environment))) return false;
  const bool done = self.succeeded(lent ? self.api->RegisterAllocator(environment, &self)
                                        : self.api->UnregisterAllocator(environment, self.info));
  self.api->ReleaseEnv(environment);
  return done;
}

size_t OrtOpsPoolSize(void* handle) {
  const std::lock_guard lock(shared(handle).mutex);
  return shared(handle).pool->mapped();
}

// Equal for equal sets of live blocks.
uint64_t OrtOpsPoolFingerprint(void* handle) {
  const std::lock_guard lock(shared(handle).mutex);
  return shared(handle).pool->fingerprint();
}
}
#pragma GCC visibility pop

}  // namespace ort_ops
