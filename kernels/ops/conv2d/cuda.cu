#include "ops/conv2d/cudnn.cuh"
#include "ops/conv2d/depthwise.cuh"
#include "ops/conv2d/direct.cuh"
#include "ops/conv2d/side_stream.cuh"
#include "ops/conv2d/tf32x3.cuh"
#include "ops/conv2d/thin.cuh"
#include "plugin/registry.h"

namespace ort_ops {
namespace cuda {
namespace {

// One of the three products of a convolution, with the copies around it.
template <class T>
class Product {
  using Bits = std::conditional_t<sizeof(T) == 2, Float16, T>;  // copies serve both half types

 public:
  Product(Cuda& call, const Convolution& conv) : call_(call), folding_(conv, kPackSize<T>), conv_(folding_.folded) {}

  void output(const T* x, const Wide<T>* w, T* y) {
    const T *image = folded_image(x), *filter = packed_weights(w);
    if (by_tf32x3(tf32x3::output, image, filter, y) || by_cudnn(cudnn::Result::kOutput, image, filter, y)) return;
    launch(direct_output, conv_.windows.count() * conv_.filters, conv_, image, filter, y);
  }

  void image_gradient(const T* dy, const Wide<T>* w, T* d_x) {
    const T* filter = packed_weights(w);
    T* image = folding_.copies_image ? call_.scratch<T>(image_size()) : d_x;
    if (!by_tf32x3(tf32x3::image_gradient, dy, filter, image) && !by_cudnn(cudnn::Result::kImage, image, filter, dy)) {
      launch(direct_image, image_size(), conv_, dy, filter, image);
    }
    if (image == d_x) return;
    const Convolution& conv = folding_.original;
    launch(unfold_image<Bits>, conv.windows.pixels() * conv.channels, folding_, conv.channels, sizes_of(conv.windows),
           reinterpret_cast<const Bits*>(image), reinterpret_cast<Bits*>(d_x));
  }

  void weight_gradient(const T* dy, const T* x, Wide<T>* d_w) {
    const T* image = folded_image(x);
    T* filter = weights_fit() ? reinterpret_cast<T*>(d_w) : call_.scratch<T>(filter_size());
    if (!by_tf32x3(tf32x3::filter_gradient, dy, image, filter) &&
        !by_cudnn(cudnn::Result::kFilter, image, filter, dy)) {
      launch(direct_filter, filter_size() * kLayoutThreads, conv_, dy, image, filter);
    }
    if (weights_fit()) return;
    const Convolution& conv = folding_.original;
    const Axes axes{conv.windows.taps(), conv.group_channels()};
    launch(unpack_weights<T>, ceil_div(conv.filters * conv.depth(), kUnpackedAtOnce * kLayoutThreads) * kLayoutThreads,
           folding_, axes, filter, d_w);
  }

 private:
  int64_t image_size() const { return conv_.windows.pixels() * conv_.channels; }
  int64_t filter_size() const { return conv_.filters * conv_.depth(); }
  static Axes sizes_of(const Windows& windows) { return {windows.across.size, windows.down.size}; }

  // Whether ONNX's layout of the weights is channels-last as it stands.
  bool weights_fit() const {
    const bool has_one_order = conv_.windows.taps() == 1 || conv_.group_channels() == 1;
    return std::is_same_v<T, Wide<T>> && has_one_order && conv_.channels == folding_.original.channels;
  }

  const T* packed_weights(const Wide<T>* w) {
    if (weights_fit()) return reinterpret_cast<const T*>(w);
    T* packed = call_.scratch<T>(filter_size());
    launch(pack_weights<T>, int64_t{conv_.filters} * conv_.group_channels(), folding_, w, packed);
    return packed;
  }

  const T* folded_image(const T* x) {
    if (!folding_.copies_image) return x;
    T* folded = call_.scratch<T>(image_size());
    const int packs = ceil_div(conv_.channels, kPackSize<T>);
    launch(fold_image<Bits>, conv_.windows.pixels() * packs, folding_, packs, sizes_of(conv_.windows),
           Axes{folding_.original.channels, folding_.across}, reinterpret_cast<const Bits*>(x),
           reinterpret_cast<Bits*>(folded));
    return folded;
  }

  template <class Function>
  bool by_tf32x3(Function function, const T* first, const T* second, T* result) {
    if constexpr (std::is_same_v<T, float>) return function(call_, conv_, first, second, result);
    return false;
  }

  bool by_cudnn(cudnn::Result result, const T* image, const T* filter, const T* output) {
    return cudnn::run(call_, conv_, result, {kElementType<T>, image, filter, output});
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t threads, const Arguments&... arguments) {
    call_.launch(kernel, ceil_div(threads, kLayoutThreads), kLayoutThreads, arguments...);
  }

  Cuda& call_;
  const Folding folding_;
  const Convolution& conv_;
};

}  // namespace
}  // namespace cuda

template <class T>
void convolve(Cuda& call, const Convolution& conv, const T* x, const Wide<T>* w, T* y) {
  if constexpr (!std::is_same_v<T, double>) {
    if (cuda::depthwise::suits(conv, {x, y})) return cuda::depthwise::output(call, conv, x, w, y);
    if (cuda::thin::output(call, conv, x, w, y)) return;
  }
  cuda::Product<T>(call, conv).output(x, w, y);
}

template <class T>
void convolve_backward(Cuda& call, const Convolution& conv, const T* dy, const T* x, const Wide<T>* w, T* d_x,
                       Wide<T>* d_w) {
  if constexpr (!std::is_same_v<T, double>) {
    if (cuda::depthwise::suits(conv, {dy, x, d_x})) {
      return cuda::side_by_side(
          call, d_w, [&] { cuda::depthwise::weight_gradient(call, conv, dy, x, d_w); }, d_x,
          [&] { cuda::depthwise::image_gradient(call, conv, dy, w, d_x); });
    }
    if (d_w && cuda::thin::weight_gradient(call, conv, dy, x, d_w)) d_w = nullptr;
  }
  cuda::Product<T> product(call, conv);
  cuda::side_by_side(
      call, d_w, [&] { product.weight_gradient(dy, x, d_w); }, d_x, [&] { product.image_gradient(dy, w, d_x); });
}

static const Registration<Cuda, Conv2d, Conv2dGrad, Conv2dTransposed> registration;

}  // namespace ort_ops
