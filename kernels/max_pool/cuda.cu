#include "batch_norm/columns.cuh"
#include "common/registry.h"
#include "max_pool/operator.h"

namespace ort_ops {
namespace cuda {
namespace {

// Loads that a thread has in flight: a row of a window, and a square of the windows over a pixel.
constexpr int kTapsAtOnce = 3, kWindowsAtOnce = 2;

template <int kSize>
struct alignas(kSize) Taps {
  uint8_t values[kSize];
};

struct Divisors {
  Divisor<int> down, across;
};

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads) pool_rows(Columns<kSize> columns, Windows windows, Divisors counts,
                                                            Normaliser<Wide<T>> norm, const T* x, Pooled<T> pooled) {
  using A = Wide<T>;
  using Row = Lanes<T, kSize>;
  Affine<A> affine[kSize];
  columns.fetch(affine, [&](int64_t c) { return Affine<A>::of(norm, c); });
  const Slide &down = windows.down, &across = windows.across;
  x += columns.channel();
  for (int64_t window = columns.first_row(); window < columns.rows; window += columns.step()) {
    int image = window;
    const int left = counts.across.split(image), top = counts.down.split(image);
    A best[kSize], chosen[kSize] = {};
    int taps[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) best[i] = kLowest<T>, taps[i] = kNoTap;
    for (int r = 0; r < down.taps; ++r) {
      const int row = down.position(top, r);
      if (!down.holds(row)) continue;
      const T* line = x + windows.pixel(image, row, 0) * columns.channels;
      for (int s = 0; s < across.taps; s += kTapsAtOnce) {
        Row seen[kTapsAtOnce];
        bool inside[kTapsAtOnce];
#pragma unroll
        for (int j = 0; j < kTapsAtOnce; ++j) {
          const int column = s + j < across.taps ? across.position(left, s + j) : -1;
          inside[j] = across.holds(column);
          seen[j] = inside[j] ? Row::load(line + column * columns.channels) : Row{};
        }
#pragma unroll
        for (int j = 0; j < kTapsAtOnce; ++j) {
#pragma unroll
          for (int i = 0; i < kSize; ++i) {
            const A value = affine[i](seen[j][i]);
            if (inside[j] && value > best[i])
              best[i] = value, chosen[i] = seen[j][i], taps[i] = r * across.taps + s + j;
          }
        }
      }
    }
    Taps<kSize> argmax;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      argmax.values[i] = taps[i];
      if (norm.relu && taps[i] != kNoTap) best[i] = where_positive(best[i], best[i]);
    }
    const int64_t at = window * columns.channels + columns.channel();
    Row::store(best, pooled.y + at);
    if (pooled.argmax) *reinterpret_cast<Taps<kSize>*>(pooled.argmax + at) = argmax;
    if (pooled.chosen) Row::store(chosen, pooled.chosen + at);
  }
}

// The windows that span a position, from the last one back.
struct Spanning {
  int window, distance;  // from the window's start

  __device__ Spanning(const Slide& slide, const Divisor<int>& stride, int position)
      : window(lesser(stride.quotient(position + slide.before), slide.count - 1)),
        distance(position + slide.before - window * slide.stride) {}

  // The tap with which the window `back` places earlier sees the position, or -1.
  __device__ int tap(const Slide& slide, const Divisor<int>& dilation, int back) const {
    int tap = distance + back * slide.stride;
    return back <= window && dilation.split(tap) == 0 && tap < slide.taps ? tap : -1;
  }

  __device__ bool reaches(const Slide& slide, int back) const {
    return back <= window && distance + back * slide.stride <= (slide.taps - 1) * slide.dilation;
  }
};

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads) unpool_rows(Columns<kSize> columns, Unpooling<T> from, Divisors sizes,
                                                              Divisors strides, Divisors dilations, T* d_x) {
  using A = Wide<T>;
  using Row = Lanes<T, kSize>;
  const auto& through = from.through;
  Affine<A> direct[kSize];
  columns.fetch(direct, [&](int64_t c) {
    return from.x ? Affine<A>{through.norm.mean(c), through.slope(c), through.offset(c)} : Affine<A>{};
  });
  const Slide &down = from.windows.down, &across = from.windows.across;
  for (int64_t pixel = columns.first_row(); pixel < columns.rows; pixel += columns.step()) {
    const int64_t at = pixel * columns.channels + columns.channel();
    const Row x = from.x ? Row::load(from.x + at) : Row{};
    int image = pixel;
    const Spanning left(across, strides.across, sizes.across.split(image));
    const Spanning top(down, strides.down, sizes.down.split(image));
    A sums[kSize] = {};
    for (int up = 0; top.reaches(down, up); up += kWindowsAtOnce) {
      for (int back = 0; left.reaches(across, back); back += kWindowsAtOnce) {
        constexpr int kSquare = kWindowsAtOnce * kWindowsAtOnce;
        Row gradients[kSquare] = {};
        Taps<kSize> chosen[kSquare] = {};
        int taps[kSquare];
#pragma unroll
        for (int j = 0; j < kSquare; ++j) {
          const int u = up + j / kWindowsAtOnce, b = back + j % kWindowsAtOnce;
          const int r = top.tap(down, dilations.down, u), s = left.tap(across, dilations.across, b);
          taps[j] = r >= 0 && s >= 0 ? r * across.taps + s : -1;
          if (taps[j] < 0) continue;
          const int64_t source =
              from.windows.window(image, top.window - u, left.window - b) * columns.channels + columns.channel();
          gradients[j] = Row::load(from.dy + source);
          chosen[j] = *reinterpret_cast<const Taps<kSize>*>(from.argmax + source);
        }
#pragma unroll
        for (int j = 0; j < kSquare; ++j) {
          if (taps[j] < 0) continue;
#pragma unroll
          for (int i = 0; i < kSize; ++i) {
            if (chosen[j].values[i] == taps[j]) sums[i] += gradients[j][i];
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i] += direct[i](x[i]);
    Row::store(sums, d_x + at);
  }
}

}  // namespace
}  // namespace cuda

using namespace cuda;

template <class T>
void pool_windows(Cuda& call, const Windows& windows, int64_t channels, const Normaliser<Wide<T>>& norm, const T* x,
                  const Pooled<T>& pooled) {
  with_lanes<T>(channels, {x, pooled.y, pooled.argmax, pooled.chosen}, [&](auto lanes) {
    const auto kernel = pool_rows<T, lanes.value>;
    const Columns<lanes.value> columns({windows.count(), channels}, kernel);
    const Divisors counts{windows.down.count, windows.across.count};
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, windows, counts, norm, x, pooled);
  });
}

template <class T>
void unpool(Cuda& call, ChannelRows size, const Unpooling<T>& from, T* d_x) {
  const Slide &down = from.windows.down, &across = from.windows.across;
  with_lanes<T>(size.channels, {from.dy, from.argmax, from.x, d_x}, [&](auto lanes) {
    const auto kernel = unpool_rows<T, lanes.value>;
    const Columns<lanes.value> columns(size, kernel);
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, from, Divisors{down.size, across.size},
                Divisors{down.stride, across.stride}, Divisors{down.dilation, across.dilation}, d_x);
  });
}

static const Registration<Cuda, MaxPool2d, MaxPool2dGrad> registration;

}  // namespace ort_ops
