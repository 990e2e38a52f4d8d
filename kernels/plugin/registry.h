// Self-registration. An operator is a class with
//
//   static Signature signature();
//   a constructor from `const Attributes&`, if it has attributes;
//   template <class T, class Device> void run(Device& call) const;
//
// and a `Registration<Device, Operator...>` object in its cpu.cc and its cuda.cu.
#pragma once

#include "plugin/node.h"

namespace ort_ops {

struct Kernel {
  virtual ~Kernel() = default;
  virtual void run(const Node& node, OrtKernelContext* context) const = 0;
};

using KernelFactory = std::unique_ptr<Kernel> (*)(const Attributes&);

// The runtime that last loaded this library, or null.
const ort::Api* latest_runtime();

void register_kernel(Signature signature, const char* provider, ElementType type, KernelFactory factory);

template <class Device, class Operator, class T>
class TypedKernel final : public Kernel {
 public:
  static std::unique_ptr<Kernel> create(const Attributes& attributes) {
    if constexpr (std::is_constructible_v<Operator, const Attributes&>) {
      return std::make_unique<TypedKernel>(Operator(attributes));
    } else {
      return std::make_unique<TypedKernel>(Operator());
    }
  }

  explicit TypedKernel(Operator op) : operator_(std::move(op)) {}

  void run(const Node& node, OrtKernelContext* context) const override {
    Device call(node, context);
    operator_.template run<T>(call);
  }

 private:
  Operator operator_;
};

template <class Device, class... Operators>
class Registration {
 public:
  Registration() { (add<Operators, float, double, Float16, BFloat16>(), ...); }

 private:
  template <class Operator, class... Types>
  static void add() {
    (register_kernel(Operator::signature(), Device::kProvider, kElementType<Types>,
                     TypedKernel<Device, Operator, Types>::create),
     ...);
  }
};

// For an operator without a float type, whose first input is int64.
template <class Device, class Operator>
struct UntypedRegistration {
  UntypedRegistration() {
    register_kernel(Operator::signature(), Device::kProvider, ElementType::kInt64,
                    TypedKernel<Device, Operator, int64_t>::create);
  }
};

}  // namespace ort_ops
