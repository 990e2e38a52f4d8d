// Many tensors in one launch. Their addresses travel as the kernel's arguments, so a CUDA graph keeps them.
#pragma once

#include "primitives/cuda/device.cuh"

namespace ort_ops::cuda {

// A tensor has a `size`, and gets a block for each `kBlockSize` elements, or for none.
template <class Tensor, int kBlockSize>
struct TensorList {
  static constexpr int kCapacity = 4000 / (sizeof(Tensor) + sizeof(int64_t)) - 1;  // arguments are limited to 4 KiB
  Tensor tensors[kCapacity];
  int64_t first_blocks[kCapacity + 1];
  int count;

  __host__ __device__ int64_t blocks() const { return first_blocks[count]; }

  // This block's tensor, and where in it the block begins.
  __device__ const Tensor& mine(int64_t& begin) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (first_blocks[middle] <= blockIdx.x ? low : high) = middle;
    }
    begin = (blockIdx.x - first_blocks[low]) * kBlockSize;
    return tensors[low];
  }

  // Calls `launch(list)` on as many lists as these tensors need.
  template <class Launch>
  static void for_each(const std::vector<Tensor>& all, const Launch& launch) {
    for (size_t first = 0; first < all.size(); first += kCapacity) {
      TensorList list{};
      list.count = lesser(all.size() - first, size_t{kCapacity});
      for (int index = 0; index < list.count; ++index) {
        list.tensors[index] = all[first + index];
        list.first_blocks[index + 1] =
            list.first_blocks[index] + greater(ceil_div(all[first + index].size, kBlockSize), 1);
      }
      launch(list);
    }
  }
};

}  // namespace ort_ops::cuda
