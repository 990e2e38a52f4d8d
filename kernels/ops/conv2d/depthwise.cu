// A thread takes four channels of a strip of neighbouring columns. It goes through the kernel a run of taps at a time,
// and reads each pixel that the run sees once.
#include <algorithm>

#include "ops/conv2d/depthwise.cuh"
#include "primitives/cuda/divisor.cuh"
#include "primitives/cuda/pack.cuh"

namespace ort_ops::cuda::depthwise {
namespace {

constexpr int kChannels = 4, kStrip = 8, kThreads = 128;
constexpr int kSummingThreads = 1 << 16;  // enough for the weights' gradient to fill a GPU
constexpr int kSumWidth = 16, kSumDepth = 32;

template <class T>
struct alignas(kChannels * sizeof(T)) Pixel {
  uint32_t words[kChannels * sizeof(T) / 4];

  __device__ float operator[](int c) const {
    if constexpr (std::is_same_v<T, float>) return __uint_as_float(words[c]);
    if constexpr (std::is_same_v<T, Float16>) return widen(Float16{uint16_t(words[c / 2] >> c % 2 * 16)});
    return __uint_as_float(c % 2 ? words[c / 2] & 0xFFFF0000 : words[c / 2] << 16);
  }

  __device__ static Pixel of(const float (&x)[kChannels]) {
    if constexpr (std::is_same_v<T, float>) {
      return {{__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])}};
    } else {
      return {{narrow_pair<T>(x[0], x[1]), narrow_pair<T>(x[2], x[3])}};
    }
  }
};

// Sizes are in pixels, which `suits` has found to fit an int.
struct Job {
  Slide down, across;
  Divisor<int> groups, strips, rows;  // of channels; along a row; of an image
  int count, runs;                    // of all strips, and in a row of the kernel

  __device__ int at(int line, int width, int column) const { return (line * width + column) * groups.value(); }
};

// Columns are `step` apart within a strip and within a run, which lets a dilated kernel share its pixels too.
__device__ int first_column(const Job& job, int strip) {
  const int step = job.across.dilation;
  return step == 1 ? strip * kStrip : strip / step * step * kStrip + strip % step;
}

#define UNROLLED _Pragma("unroll")

// Backwards, the strip is of dX and the pixels are of dY. With a stride, it then starts at an even padded column.
template <class T, int kTaps, int kStride, bool kBackwards>
__global__ void __launch_bounds__(kThreads) slide(const __grid_constant__ Job job, const Pixel<T>* __restrict__ from,
                                                  const Pixel<float>* __restrict__ weights, Pixel<T>* __restrict__ to) {
  constexpr int kSeen = kBackwards ? (kStrip + kTaps - 2) / kStride + 1 : (kStrip - 1) * kStride + kTaps;
  const Slide &down = job.down, &across = job.across;
  int image = blockIdx.x * kThreads + threadIdx.x;
  const int group = job.groups.split(image), step = across.dilation;
  if (image >= job.count) return;
  const int left = first_column(job, job.strips.split(image)) - (kBackwards ? across.before % kStride : 0);
  const int row = job.rows.split(image), width = kBackwards ? across.count : across.size;
  float sums[kStrip][kChannels] = {};
  for (int r = 0; r < down.taps; ++r) {
    const int source = kBackwards ? down.window_at(row, r) : down.position(row, r);
    if (source < 0 || (!kBackwards && source >= down.size)) continue;
    const Pixel<T>* line = from + job.at(image * (kBackwards ? down.count : down.size) + source, width, 0) + group;
    for (int tap = 0; tap < across.taps; tap += kTaps) {
      const int first =
          kBackwards ? (left + across.before - (tap + kTaps - 1) * step) / kStride : across.position(left, tap);
      Pixel<T> seen[kSeen];
      UNROLLED for (int k = 0; k < kSeen; ++k) {
        const int column = first + k * step;
        seen[k] = unsigned(column) < unsigned(width) ? line[job.at(0, 0, column)] : Pixel<T>{};
      }
      UNROLLED for (int s = 0; s < kTaps; ++s) {
        if (s > 0 && tap + s >= across.taps) break;
        const Pixel<float> w = weights[job.at(r, across.taps, tap + s) + group];
        UNROLLED for (int p = 0; p < kStrip; ++p) {
          if (kBackwards && (p + kTaps - 1 - s) % kStride) continue;
          const Pixel<T>& x = seen[kBackwards ? (p + kTaps - 1 - s) / kStride : p * kStride + s];
          UNROLLED for (int c = 0; c < kChannels; ++c) sums[p][c] = fmaf(x[c], w[c], sums[p][c]);
        }
      }
    }
  }
  const int length = kBackwards ? across.size : across.count;
  UNROLLED for (int p = 0; p < kStrip; ++p) {
    if (const int column = left + p * step; unsigned(column) < unsigned(length)) {
      to[job.at(image * job.rows.value() + row, length, column) + group] = Pixel<T>::of(sums[p]);
    }
  }
}

// A thread sums one run's taps over a part of the strips, into [parts, taps, channels].
template <class T, int kTaps, int kStride>
__global__ void __launch_bounds__(kThreads)
    sum_taps(const __grid_constant__ Job job, int share, const Pixel<T>* __restrict__ dy,
             const Pixel<T>* __restrict__ x, Pixel<float>* __restrict__ partial) {
  constexpr int kSeen = (kStrip - 1) * kStride + kTaps;
  const Slide &down = job.down, &across = job.across;
  int rest = blockIdx.x * kThreads + threadIdx.x;
  const int group = job.groups.split(rest), step = across.dilation;
  const int tap = rest % job.runs * kTaps, r = rest / job.runs % down.taps, part = rest / job.runs / down.taps;
  if (int64_t{part} * share >= job.count) return;
  float sums[kTaps][kChannels] = {};
  for (int strip = part * share, end = min(strip + share, job.count); strip < end; ++strip) {
    int image = strip;
    const int left = first_column(job, job.strips.split(image)), row = job.rows.split(image);
    if (!down.holds(down.position(row, r))) continue;
    const Pixel<T>* line = x + job.at(image * down.size + down.position(row, r), across.size, 0) + group;
    const Pixel<T>* slopes = dy + job.at(image * down.count + row, across.count, 0) + group;
    Pixel<T> seen[kSeen], slope[kStrip];
    UNROLLED for (int k = 0; k < kSeen; ++k) {
      const int column = across.position(left, tap) + k * step;
      seen[k] = across.holds(column) ? line[job.at(0, 0, column)] : Pixel<T>{};
    }
    UNROLLED for (int p = 0; p < kStrip; ++p) {
      slope[p] = left + p * step < across.count ? slopes[job.at(0, 0, left + p * step)] : Pixel<T>{};
    }
    UNROLLED for (int p = 0; p < kStrip; ++p) {
      UNROLLED for (int s = 0; s < kTaps; ++s) {
        UNROLLED for (int c = 0; c < kChannels; ++c) sums[s][c] =
            fmaf(slope[p][c], seen[p * kStride + s][c], sums[s][c]);
      }
    }
  }
  UNROLLED for (int s = 0; s < kTaps; ++s) {
    if (tap + s < across.taps)
      partial[job.at(part * down.taps + r, across.taps, tap + s) + group] = Pixel<float>::of(sums[s]);
  }
}

// From [parts, taps, channels] to ONNX's [channels, taps].
__global__ void add_up_taps(const float* __restrict__ partial, int parts, int taps, int channels, float* d_w) {
  __shared__ float totals[kSumDepth][kSumWidth];
  const int own = threadIdx.x % kSumWidth, lane = threadIdx.x / kSumWidth, size = taps * channels;
  const int place = blockIdx.x * kSumWidth + own;
  float total = 0;
#pragma unroll 8
  for (int part = lane; part < parts; part += kSumDepth) total += partial[int64_t{part} * size + min(place, size - 1)];
  totals[lane][own] = total;
  __syncthreads();
  if (lane > 0 || place >= size) return;
  for (int other = 1; other < kSumDepth; ++other) total += totals[other][own];
  d_w[place % channels * taps + place / channels] = total;
}

__global__ void put_channels_last(const float* __restrict__ w, int taps, int channels, float* turned) {
  const int place = blockIdx.x * kThreads + threadIdx.x;
  if (place < taps * channels) turned[place] = w[place % channels * taps + place / channels];
}

int run_length(const Slide& across) { return across.taps <= 3 ? 3 : across.taps <= 5 ? 5 : 7; }

Job job_of(const Convolution& conv, int rows, int columns) {
  const auto& [images, down, across] = conv.windows;
  const int strips = ceil_div(columns, kStrip * across.dilation) * across.dilation;
  return {down,
          across,
          conv.channels / kChannels,
          strips,
          rows,
          int(images * rows * strips),
          ceil_div(across.taps, run_length(across))};
}

// Calls `visit` with the length of a run and the stride, as types.
template <class Visit>
void with_run(const Slide& across, const Visit& visit) {
  const auto with_stride = [&](auto taps) {
    across.stride == 1 ? visit(taps, std::integral_constant<int, 1>{}) : visit(taps, std::integral_constant<int, 2>{});
  };
  if (run_length(across) == 3) return with_stride(std::integral_constant<int, 3>{});
  run_length(across) == 5 ? with_stride(std::integral_constant<int, 5>{})
                          : with_stride(std::integral_constant<int, 7>{});
}

template <class T>
const Pixel<T>* pixels(const T* data) {
  return reinterpret_cast<const Pixel<T>*>(data);
}

template <bool kBackwards, class T>
void slide_over(Cuda& call, const Convolution& conv, const Job& job, const T* from, const float* w, T* to) {
  const int size = conv.channels * conv.windows.taps();
  float* turned = call.scratch<float>(size);
  call.launch(put_channels_last, ceil_div(size, kThreads), kThreads, w, conv.windows.taps(), conv.channels, turned);
  with_run(job.across, [&](auto taps, auto stride) {
    call.launch(slide<T, taps(), stride(), kBackwards>, ceil_div(job.count * job.groups.value(), kThreads), kThreads,
                job, pixels(from), pixels(turned), reinterpret_cast<Pixel<T>*>(to));
  });
}

}  // namespace

bool suits(const Convolution& conv, std::initializer_list<const void*> tensors) {
  const auto& [images, down, across] = conv.windows;
  const double widest = greater(across.size, across.count) + double(kStrip) * across.dilation;
  const bool is_small = images * widest * greater(down.size, down.count) * conv.channels < INT32_MAX;
  const bool has_run = across.stride == 1 || (across.stride == 2 && across.dilation == 1 && across.taps <= 7);
  return conv.is_depthwise() && !conv.channels_first && conv.channels % kChannels == 0 && is_small && has_run &&
         std::all_of(tensors.begin(), tensors.end(), [](const void* address) { return is_aligned(address); });
}

template <class T>
void output(Cuda& call, const Convolution& conv, const T* x, const float* w, T* y) {
  slide_over<false>(call, conv, job_of(conv, conv.windows.down.count, conv.windows.across.count), x, w, y);
}

template <class T>
void image_gradient(Cuda& call, const Convolution& conv, const T* dy, const float* w, T* d_x) {
  const Slide& across = conv.windows.across;
  slide_over<true>(call, conv, job_of(conv, conv.windows.down.size, across.size + across.before % across.stride), dy, w,
                   d_x);
}

template <class T>
void weight_gradient(Cuda& call, const Convolution& conv, const T* dy, const T* x, float* d_w) {
  const Job job = job_of(conv, conv.windows.down.count, conv.windows.across.count);
  const int64_t owners = int64_t{job.groups.value()} * job.runs * job.down.taps, size = conv.channels * conv.depth();
  const int share = greater(ceil_div(job.count, ceil_div(kSummingThreads, owners)), 2),
            parts = ceil_div(job.count, share);
  float* partial = call.scratch<float>(parts * size);
  with_run(job.across, [&](auto taps, auto stride) {
    call.launch(sum_taps<T, taps(), stride()>, ceil_div(parts * owners, kThreads), kThreads, job, share, pixels(dy),
                pixels(x), reinterpret_cast<Pixel<float>*>(partial));
  });
  call.launch(add_up_taps, ceil_div(size, kSumWidth), kSumWidth * kSumDepth, partial, parts, conv.windows.taps(),
              conv.channels, d_w);
}

#define INSTANTIATE(T)                                                                 \
  template void output(Cuda&, const Convolution&, const T*, const float*, T*);         \
  template void image_gradient(Cuda&, const Convolution&, const T*, const float*, T*); \
  template void weight_gradient(Cuda&, const Convolution&, const T*, const T*, float*);
INSTANTIATE(float)
INSTANTIATE(Float16)
INSTANTIATE(BFloat16)

}  // namespace ort_ops::cuda::depthwise
