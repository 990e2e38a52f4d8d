#pragma once

#include "plugin/call.h"

namespace ort_ops {

// A vector of T or of int64, or none.
template <class T>
struct Evidence {
  const T* floats = nullptr;
  const int64_t* integers = nullptr;
  int64_t size = 0;

  explicit Evidence(const Tensor& tensor) {
    tensor.require_rank(1);
    if (tensor) size = tensor.size();
    if (tensor.type == ElementType::kInt64) {
      integers = tensor.data<int64_t>();
    } else {
      floats = tensor.data<T>();
    }
  }

  ORT_OPS_HOST_DEVICE T at(int64_t index) const {
    return index >= size ? T{} : integers ? narrow<T>(integers[index]) : floats[index];
  }
};

template <class T>
struct Verdict {
  static constexpr int kEntries = 4;
  const T* otherwise;
  T* status;
  const uint8_t* bad;
  int64_t count, code;
  Evidence<T> found, other;

  // `first` is `count` if no entry is bad.
  ORT_OPS_HOST_DEVICE void write(int64_t first) const {
    const T fault[kEntries] = {narrow<T>(code), narrow<T>(first), found.at(first), other.at(first)};
    for (int i = 0; i < kEntries; ++i) status[i] = first < count ? fault[i] : otherwise[i];
  }
};

// Each device defines `judge(call, verdict)`.
struct FirstFault {
  int64_t code;

  explicit FirstFault(const Attributes& attributes) : code(attributes.integer("code", 1)) {}

  static Signature signature() {
    return {kInternalDomain,
            "FirstFault",
            {{"Otherwise"}, {"Bad", kBool}, {"Found", kFloatOrInt64}, {"Other", kFloatOrInt64 | kOptional}},
            {{"Status"}}};
  }

  template <class T, class Device>
  void run(Device& call) const {
    const Tensor otherwise = call.input(0), bad = call.input(1);
    otherwise.require_shape(Shape(1, Verdict<T>::kEntries), "Status");
    bad.require_rank(1);
    const Evidence<T> found(call.input(2)), other(call.input(3));
    T* status = call.template output<T>(0, otherwise.shape);
    judge(call, Verdict<T>{otherwise.data<T>(), status, bad.data<uint8_t>(), bad.size(), code, found, other});
  }
};

}  // namespace ort_ops
