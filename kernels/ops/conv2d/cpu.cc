#include "ops/conv2d/merged_groups.h"
#include "ops/conv2d/patches.h"
#include "ops/conv2d/winograd.h"
#include "plugin/registry.h"
#include "primitives/cpu/widened.h"

namespace ort_ops {

using namespace cpu;

namespace {

int64_t image_size(const Convolution& conv) { return conv.windows.pixels() * conv.channels; }
int64_t output_size(const Convolution& conv) { return conv.windows.count() * conv.filters; }

}  // namespace

template <class A>
struct ConvolutionMethod {
  using Function = void (*)(Cpu&, const Convolution&, const A*, const A*, A*);
  Function output, image_gradient, weight_gradient;

  static ConvolutionMethod of(const Convolution& conv) {
    if constexpr (std::is_same_v<A, float>) {
      if (winograd::suits(conv)) return {winograd::convolve, winograd::image_gradient, winograd::weight_gradient};
    }
    return {convolve_patches<A>, image_gradient_by_patches<A>, weight_gradient_by_patches<A>};
  }
};

template <class T>
void convolve(Cpu& call, const Convolution& given, const T* x, const Wide<T>* w, T* y) {
  const MergedGroups groups(given);
  const Convolution& conv = groups.merged;
  Widened<T> wide(call);
  const auto method = ConvolutionMethod<Wide<T>>::of(conv);
  method.output(call, conv, wide.input(x, image_size(conv)), groups.weights(call, w),
                wide.output(y, output_size(conv)));
  wide.finish();
}

template <class T>
void convolve_backward(Cpu& call, const Convolution& given, const T* dy, const T* x, const Wide<T>* w, T* d_x,
                       Wide<T>* d_w) {
  const MergedGroups groups(given);
  const Convolution& conv = groups.merged;
  const auto method = ConvolutionMethod<Wide<T>>::of(conv);
  Widened<T> wide(call);
  const Wide<T>* gradient = wide.input(dy, output_size(conv));
  if (d_w) {
    const Wide<T>* image = wide.input(x, image_size(conv));
    groups.weight_gradient(call, d_w, [&](auto* to) { method.weight_gradient(call, conv, gradient, image, to); });
  }
  if (d_x) method.image_gradient(call, conv, gradient, groups.weights(call, w), wide.output(d_x, image_size(conv)));
  wide.finish();
}

static const Registration<Cpu, Conv2d, Conv2dGrad, Conv2dTransposed> registration;

}  // namespace ort_ops
