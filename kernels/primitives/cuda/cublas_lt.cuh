// Matrix products by cuBLASLt.
//
// cuBLASLt is column-major, so it is asked for the transposed product: our right factor is its A, and our left its B.
// The algorithm is its heuristic's first choice. Timing several would be faster at times, but not reproducible.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "primitives/cuda/device.cuh"
#include "primitives/lru_cache.h"
#include "vendor/cublas_lt.cuh"

namespace ort_ops::cuda::lt {

// out = left times right + addend + bias, all row-major. It is the key under which an algorithm is remembered.
struct ProductForm {
  int64_t rows, columns, depth;
  int64_t left_stride, right_stride, out_stride;
  ElementType type, out_type;
  bool left_transposed, right_transposed, tf32;
  int64_t count = 1, left_step = 0, right_step = 0;  // for a batch, whose results are dense
};

struct ProductData {
  const void *left, *right;
  void* out;
  const void *addend, *bias;  // of the type of `out`; the addend has its layout, and may be it
};

inline const Api& api() {
  static const Api loaded;
  return loaded;
}

inline void check(int status) {
  if (status != 0) throw std::runtime_error(std::string("cuBLASLt failed: ") + api().describe_status(status));
}

using Descriptor = std::unique_ptr<void, Api::Destroy>;

template <class Create, class... Arguments>
Descriptor make(Create create, Api::Destroy destroy, Arguments... arguments) {
  void* made = nullptr;
  check(create(&made, arguments...));
  return {made, destroy};
}

template <class Value>
void set(Api::Set setter, const Descriptor& descriptor, int attribute, Value value) {
  check(setter(descriptor.get(), attribute, &value, sizeof(value)));
}

inline int data_type(ElementType type) {
  if (type == ElementType::kFloat16) return CUDA_R_16F;
  if (type == ElementType::kBFloat16) return CUDA_R_16BF;
  return type == ElementType::kFloat64 ? CUDA_R_64F : CUDA_R_32F;
}

inline Descriptor layout_of(ElementType type, int64_t rows, int64_t columns, int64_t stride, bool transposed) {
  if (transposed) std::swap(rows, columns);
  return make(api().create_layout, api().destroy_layout, data_type(type), columns, rows, stride);
}

inline Descriptor operation_of(const ProductForm& form, const void* bias) {
  const bool is_double = form.type == ElementType::kFloat64, tf32 = form.tf32 && form.type == ElementType::kFloat32;
  const int compute_type = is_double ? kComputeDouble : tf32 ? kComputeTf32 : kComputeFloat;
  Descriptor operation =
      make(api().create_operation, api().destroy_operation, compute_type, is_double ? CUDA_R_64F : CUDA_R_32F);
  set<int32_t>(api().set_operation, operation, kTransposeA, form.right_transposed);
  set<int32_t>(api().set_operation, operation, kTransposeB, form.left_transposed);
  if (bias) {
    set<int32_t>(api().set_operation, operation, kEpilogue, kAddBias);
    set(api().set_operation, operation, kBiasPointer, bias);
  }
  return operation;
}

// Descriptors hold the bias's address, so concurrent runs cannot share them. They are cheap to make.
struct Description {
  Description(const ProductForm& form, const void* bias)
      : operation(operation_of(form, bias)),
        a(layout_of(form.type, form.depth, form.columns, form.right_stride, form.right_transposed)),
        b(layout_of(form.type, form.rows, form.depth, form.left_stride, form.left_transposed)),
        out(layout_of(form.out_type, form.rows, form.columns, form.out_stride, false)) {
    if (form.count == 1) return;
    for (const Descriptor* layout : {&a, &b, &out}) set<int32_t>(api().set_layout, *layout, kBatchCount, form.count);
    set(api().set_layout, a, kBatchStep, form.right_step);
    set(api().set_layout, b, kBatchStep, form.left_step);
    set(api().set_layout, out, kBatchStep, form.rows * form.out_stride);
  }

  Descriptor operation, a, b, out;
};

// No kernel needs more than 16 bytes, so where a tensor happens to lie does not change the algorithm.
inline uint32_t alignment_of(const ProductData& data) {
  uintptr_t bits = 16;
  for (const void* address : {data.left, data.right, static_cast<const void*>(data.out), data.addend, data.bias}) {
    bits |= reinterpret_cast<uintptr_t>(address);
  }
  return bits & -bits;
}

inline std::optional<Choice> choose(void* handle, const Description& product, uint32_t alignment,
                                    uint64_t workspace_bytes) {
  const Descriptor preference = make(api().create_preference, api().destroy_preference);
  set(api().set_preference, preference, kMostWorkspace, workspace_bytes);
  set<uint32_t>(api().set_preference, preference, kReductions, kReduceInComputeType);
  for (const int attribute : kAlignments) set(api().set_preference, preference, attribute, alignment);
  Choice choice{};
  int found = 0;
  const int status = api().choose(handle, product.operation.get(), product.a.get(), product.b.get(), product.out.get(),
                                  product.out.get(), preference.get(), 1, &choice, &found);
  if (status != kNotSupported) check(status);
  return found ? std::optional(choice) : std::nullopt;
}

// With enough tiles to fill the GPU, half types are as fast without a workspace. Given one, some of their kernels have
// it cleared first, which stalls a CUDA graph.
inline uint64_t workspace_for(const ProductForm& form) {
  constexpr int64_t kManyResults = 1 << 21;
  const bool is_half = form.type == ElementType::kFloat16 || form.type == ElementType::kBFloat16;
  return is_half && form.count * form.rows * form.columns >= kManyResults ? 0 : 32 << 20;
}

struct Plan {
  void* handle;
  std::optional<Choice> choice;
};

inline Plan plan_for(const ProductForm& form, const void* bias, uint32_t alignment) {
  constexpr size_t kMostPlans = 4096;
  using Key = std::array<int64_t, 17>;
  static std::mutex mutex;
  static auto& handles = *new std::map<int, void*>;
  static auto& plans = *new LruCache<Key, Plan>(kMostPlans);

  const int device = Cuda::device();
  const Key key{form.rows,
                form.columns,
                form.depth,
                form.left_stride,
                form.right_stride,
                form.out_stride,
                int(form.type),
                int(form.out_type),
                bias != nullptr,
                form.left_transposed,
                form.right_transposed,
                form.tf32,
                alignment,
                form.count,
                form.left_step,
                form.right_step,
                device};
  const std::lock_guard lock(mutex);
  return plans.get(key, [&] {
    void*& handle = handles[device];
    if (!handle) check(api().create(&handle));
    return Plan{handle, choose(handle, Description(form, bias), alignment, workspace_for(form))};
  });
}

// The heuristic takes longer than a small step, and the number of a batch's rows may change with every batch. So one
// choice serves an eighth of each doubling, along whichever axis no matrix is stored by.
inline ProductForm typical_of(ProductForm form) {
  constexpr int64_t kFewestRounded = 512, kStepsPerDoubling = 8;
  int64_t* size = !form.left_transposed ? &form.rows : !form.right_transposed ? &form.depth : nullptr;
  if (!size || form.count > 1 || *size < kFewestRounded || *size > INT32_MAX / 2) return form;
  const int64_t step = (int64_t{1} << floor_log2(*size)) / kStepsPerDoubling;
  *size = ceil_div(*size, step) * step;
  return form;
}

// Returns the status.
inline int multiply_as_planned(Cuda& call, const ProductForm& form, const ProductData& data, const Plan& plan) {
  const auto& [handle, choice] = plan;
  if (!choice) return kNotSupported;
  const Description product(form, data.bias);
  const float floats[] = {0, 1};
  const double doubles[] = {0, 1};
  const auto scale = [&](bool is_one) -> const void* {
    if (form.type == ElementType::kFloat64) return doubles + is_one;
    return floats + is_one;
  };
  return api().multiply(handle, product.operation.get(), scale(true), data.right, product.a.get(), data.left,
                        product.b.get(), scale(data.addend), data.addend ? data.addend : data.out, product.out.get(),
                        data.out, product.out.get(), choice->algorithm, call.scratch<char>(choice->workspace_bytes),
                        choice->workspace_bytes, call.stream());
}

// Returns false, having done nothing, if cuBLASLt has no algorithm.
inline bool try_to_multiply(Cuda& call, const ProductForm& form, const ProductData& data) {
  const auto plan = [&](const ProductForm& chosen_for) { return plan_for(chosen_for, data.bias, alignment_of(data)); };
  int status = multiply_as_planned(call, form, data, plan(typical_of(form)));
  if (status != 0) status = multiply_as_planned(call, form, data, plan(form));
  if (status != kNotSupported) check(status);
  return status == 0;
}

}  // namespace ort_ops::cuda::lt
