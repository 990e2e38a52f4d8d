// One run of one node: its inputs, outputs and scratch memory. Each device extends it.
#pragma once

#include "plugin/node.h"

namespace ort_ops {

class Call {
 public:
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Fails if the input's type is not what the signature says.
  Tensor input(size_t index) const;

  // How many nodes this one stands for; see Signature::repeats.
  size_t repetitions() const { return node_.repetitions; }

  // Allocates an output. Null if nobody asked for it, and possibly if it is empty.
  template <class T>
  T* output(size_t index, const Shape& shape) {
    return static_cast<T*>(allocate_output(index, shape));
  }

  // Of an output that is wanted, and has this shape.
  ElementType output_type(size_t index, const Shape& shape);

  // Uninitialised memory on the device, which lasts for this call's work.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate_scratch(element_count({count}) * sizeof(T)));
  }

  // Frees the scratch memory that is taken while it lives.
  class ScratchScope {
   public:
    explicit ScratchScope(Call& call) : call_(call), kept_(call.scratch_.size()) {}
    ScratchScope(const ScratchScope&) = delete;
    ~ScratchScope() { call_.free_scratch(kept_); }

   private:
    Call& call_;
    size_t kept_;
  };

 protected:
  Call(const Node& node, OrtKernelContext* context) : node_(node), api_(node.api), context_(context) {}
  ~Call() { free_scratch(0); }

  virtual void* allocate(size_t bytes) = 0;

  const Node& node_;
  const ort::Api& api_;
  OrtKernelContext* context_;

 private:
  void describe_value(const OrtValue* value, Tensor& tensor) const;
  OrtValue* output_value(size_t index, const Shape& shape);
  void check_type(const Tensor& tensor, unsigned traits) const;
  void* allocate_output(size_t index, const Shape& shape);
  void* allocate_scratch(size_t bytes);
  void free_scratch(size_t kept);

  std::vector<void*> scratch_;
};

}  // namespace ort_ops
