#include "common/cpu/chunks.h"
#include "common/registry.h"
#include "conv2d/merged_groups.h"
#include "conv2d/patches.h"
#include "conv2d/winograd.h"

namespace ort_ops {

using namespace cpu;

namespace {

int64_t image_size(const Convolution& conv) { return conv.windows.pixels() * conv.channels; }
int64_t output_size(const Convolution& conv) { return conv.windows.count() * conv.filters; }

template <class T>
const Wide<T>* widened(Cpu& call, const T* values, int64_t count) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    return values;
  } else {
    Wide<T>* wide = call.scratch<Wide<T>>(count);
    call.parallel_for(count, 1,
                      [&](int64_t begin, int64_t end) { widen_chunk(values + begin, end - begin, wide + begin); });
    return wide;
  }
}

// Has `fill(wide)` compute `count` values, which end up in `values`.
template <class T, class Fill>
void narrowed(Cpu& call, T* values, int64_t count, const Fill& fill) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    fill(values);
  } else {
    Wide<T>* wide = call.scratch<Wide<T>>(count);
    fill(wide);
    call.parallel_for(count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i += kChunkSize) write(wide + i, lesser(kChunkSize, end - i), values + i, false);
    });
  }
}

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
  narrowed(call, y, output_size(conv), [&](auto* wide) {
    ConvolutionMethod<Wide<T>>::of(conv).output(call, conv, widened(call, x, image_size(conv)), groups.weights(call, w),
                                                wide);
  });
}

template <class T>
void convolve_backward(Cpu& call, const Convolution& given, const T* dy, const T* x, const Wide<T>* w, T* d_x,
                       Wide<T>* d_w) {
  const MergedGroups groups(given);
  const Convolution& conv = groups.merged;
  const auto method = ConvolutionMethod<Wide<T>>::of(conv);
  const Wide<T>* gradient = widened(call, dy, output_size(conv));
  if (d_w) {
    groups.weight_gradient(call, d_w, [&](auto* to) {
      method.weight_gradient(call, conv, gradient, widened(call, x, image_size(conv)), to);
    });
  }
  if (d_x) {
    narrowed(call, d_x, image_size(conv),
             [&](auto* to) { method.image_gradient(call, conv, gradient, groups.weights(call, w), to); });
  }
}

static const Registration<Cpu, Conv2d, Conv2dGrad> registration;

}  // namespace ort_ops
