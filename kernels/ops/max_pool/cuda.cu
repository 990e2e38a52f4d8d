#include "ops/max_pool/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/channel_columns.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kTapsAtOnce = 3;  // loads that a thread has in flight

// A byte for each lane.
template <int kSize>
using Taps = std::conditional_t<kSize == 8, uint64_t, std::conditional_t<kSize == 4, uint32_t, uint8_t>>;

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
    Taps<kSize> argmax = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      argmax |= Taps<kSize>(taps[i]) << 8 * i;
      if (norm.relu && taps[i] != kNoTap) best[i] = where_positive(best[i], best[i]);
    }
    const int64_t at = columns.offset(window);
    Row::store(best, pooled.y + at);
    if (pooled.argmax) *reinterpret_cast<Taps<kSize>*>(pooled.argmax + at) = argmax;
    if (pooled.chosen) Row::store(chosen, pooled.chosen + at);
  }
}

// What a window hands back.
template <class T, int kSize>
struct Returned {
  Lanes<T, kSize> gradient;
  Taps<kSize> chosen;

  __device__ static Returned load(const Unpooling<T>& from, int64_t at) {
    return {Lanes<T, kSize>::load(from.dy + at), *reinterpret_cast<const Taps<kSize>*>(from.argmax + at)};
  }

  __device__ void add_to(Wide<T> (&sums)[kSize], int tap) const {
    const Taps<kSize> differences = chosen ^ Taps<kSize>(0x0101010101010101) * tap;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (!(differences & Taps<kSize>(0xFF) << 8 * i)) sums[i] += gradient[i];
    }
  }
};

// The gradient that comes through the statistics, as a function of x.
template <class T, int kSize>
struct Direct {
  using A = Wide<T>;
  Affine<A> lanes[kSize];

  __device__ Direct(const Columns<kSize>& columns, const Unpooling<T>& from) {
    const auto& through = from.through;
    columns.fetch(lanes, [&](int64_t c) {
      return from.x ? Affine<A>{through.norm.mean(c), through.slope(c), through.offset(c)} : Affine<A>{};
    });
  }

  __device__ void start(A (&sums)[kSize], const Lanes<T, kSize>& x) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i] = lanes[i](x[i]);
  }
};

// The window that sees a position with this tap, or -1.
__device__ int window_at(const Slide& slide, const Divisor<int>& stride, int position, int tap) {
  int start = position - slide.position(0, tap);
  return start >= 0 && stride.split(start) == 0 && start < slide.count ? start : -1;
}

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads)
    unpool_rows(Columns<kSize> columns, Unpooling<T> from, Divisors sizes, Divisors strides, T* d_x) {
  using Row = Lanes<T, kSize>;
  const Direct<T, kSize> direct(columns, from);
  const Slide &down = from.windows.down, &across = from.windows.across;
  for (int64_t pixel = columns.first_row(); pixel < columns.rows; pixel += columns.step()) {
    int image = pixel;
    const int column = sizes.across.split(image), row = sizes.down.split(image);
    Wide<T> sums[kSize];
    direct.start(sums, from.x ? Row::load(from.x + columns.offset(pixel)) : Row{});
#pragma unroll 1
    for (int r = 0; r < down.taps; ++r) {
      const int top = window_at(down, strides.down, row, r);
#pragma unroll 1
      for (int s = 0; top >= 0 && s < across.taps; ++s) {
        const int left = window_at(across, strides.across, column, s);
        if (left < 0) continue;
        Returned<T, kSize>::load(from, columns.offset(from.windows.window(image, top, left)))
            .add_to(sums, r * across.taps + s);
      }
    }
    Row::store(sums, d_x + columns.offset(pixel));
  }
}

// For the usual windows: up to 3 x 3, with strides of 2. A thread takes the 2 x 2 pixels at one window's corner, which
// only that window and the three before it can see.
template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads, sizeof(T) == 4 ? 3 : 2)
    unpool_quad_rows(Columns<kSize> columns, Unpooling<T> from, Divisors quads, T* d_x) {
  using Row = Lanes<T, kSize>;
  const Direct<T, kSize> direct(columns, from);
  const Slide &down = from.windows.down, &across = from.windows.across;
  for (int64_t quad = columns.first_row(); quad < columns.rows; quad += columns.step()) {
    int image = quad;
    const int left = quads.across.split(image), top = quads.down.split(image);
    const int row = down.position(top, 0), column = across.position(left, 0);
    const int64_t corner = columns.offset(from.windows.pixel(image, row, column));
    const int64_t last = columns.offset(from.windows.window(image, top, left));
    const auto pixel = [&](int i) { return corner + (i / 2 * across.size + i % 2) * columns.channels; };
    Returned<T, kSize> returned[4] = {};
    Row x[4] = {};
    bool has_pixel[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool has_window = (unsigned(top - i / 2) < down.count) & (unsigned(left - i % 2) < across.count) &
                              (i / 2 * 2 < down.taps) & (i % 2 * 2 < across.taps);
      if (has_window)
        returned[i] = Returned<T, kSize>::load(from, last - (i / 2 * across.count + i % 2) * columns.channels);
      has_pixel[i] = down.holds(row + i / 2) & across.holds(column + i % 2);
      if (has_pixel[i] & (from.x != nullptr)) x[i] = Row::load(from.x + pixel(i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Wide<T> sums[kSize];
      direct.start(sums, x[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int r = i / 2 + j / 2 * 2, s = i % 2 + j % 2 * 2;
        if (r < 3 && s < 3) returned[j].add_to(sums, r * across.taps + s);
      }
      if (has_pixel[i]) Row::store(sums, d_x + pixel(i));
    }
  }
}

bool is_usual(const Slide& slide) {
  return slide.stride == 2 && slide.dilation == 1 && (slide.taps == 2 || slide.taps == 3);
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
    if constexpr (lanes.value > 1) {
      if (is_usual(down) && is_usual(across)) {
        const Divisors quads{ceil_div(down.before + down.size, 2), ceil_div(across.before + across.size, 2)};
        const auto kernel = unpool_quad_rows<T, lanes.value>;
        const Columns<lanes.value> columns(
            {from.windows.images * quads.down.value() * quads.across.value(), size.channels}, kernel);
        return call.launch(kernel, columns.blocks(), kColumnThreads, columns, from, quads, d_x);
      }
    }
    const auto kernel = unpool_rows<T, lanes.value>;
    const Columns<lanes.value> columns(size, kernel);
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, from, Divisors{down.size, across.size},
                Divisors{down.stride, across.stride}, d_x);
  });
}

static const Registration<Cuda, MaxPool2d, MaxPool2dGrad> registration;

}  // namespace ort_ops
