#include "conv2d/thin.cuh"

#include "common/cuda/sum.cuh"

namespace ort_ops::cuda {
namespace {

// A block works on 64 filters and on squares of 16 x 16 outputs. A step multiplies [16, 8] by [8, 8].
constexpr int kFilters = 64, kSide = 16, kStep = 8, kWarps = 4, kBlockThreads = kWarps * kWarpSize, kResident = 3;
constexpr int kMostChannels = 4, kMostDepth = 160, kMostStride = 2, kMostTaps = 7;

template <class T>
__device__ uint32_t as_tf32(T value) {
  uint32_t bits = __float_as_uint(widen(value));
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// Lane 4g + t holds rows g and g + 8 of `left` at columns t and t + 4, rows t and t + 4 of the right factor's column g,
// and the sums of rows g and g + 8 at columns 2t and 2t + 1. The host never gets here on an older GPU.
__device__ void multiply_step(const uint32_t (&left)[4], uint32_t upper, uint32_t lower, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
#endif
}

struct Square {
  int image, top, left;
};

// The grid is `parts` by `chunks` blocks: the parts take turns at the squares, and each chunk has its own filters.
struct Tiling {
  Convolution conv;
  Divisor<int> down, across, height, width;  // how many squares, and the size of the tile under one
  int squares, pitch, depth, steps, chunks, parts;

  explicit Tiling(const Convolution& conv)
      : conv(conv),
        down(ceil_div(conv.windows.down.count, kSide)),
        across(ceil_div(conv.windows.across.count, kSide)),
        height((kSide - 1) * conv.windows.down.stride + conv.windows.down.taps),
        width((kSide - 1) * conv.windows.across.stride + conv.windows.across.taps),
        squares(conv.windows.images * down.value() * across.value()),
        pitch(width.value() + ((21 - width.value()) & 31)),  // neighbouring taps in two rows then share no bank
        depth(conv.depth()),
        steps(ceil_div(depth, kStep)),
        chunks(ceil_div(conv.filters, kFilters)),
        parts(lesser(squares, greater(Cuda::processors() * kResident / chunks, 1))) {}

  ORT_OPS_HOST_DEVICE int tile_words() const { return conv.channels * height.value() * pitch; }
  __device__ int part() const { return blockIdx.x / chunks; }
  __device__ int first_filter() const { return blockIdx.x % chunks * kFilters; }

  __device__ Square square(int index) const {
    const int left = across.split(index) * kSide, top = down.split(index) * kSide;
    return {index, top, left};
  }

  // Where in the tile a filter's kth weight looks, from the window's corner.
  __device__ int place(int k) const {
    const int columns = conv.windows.across.taps, rows = conv.windows.down.taps;
    return k < depth ? (k / columns / rows * height.value() + k / columns % rows) * pitch + k % columns : 0;
  }

  // The whole block must call it.
  template <class T>
  __device__ void load(const Square& at, const T* x, uint32_t* tile) const {
    constexpr int kAtOnce = 11;
    const int top = conv.windows.down.position(at.top, 0), left = conv.windows.across.position(at.left, 0);
    const int count = conv.channels * height.value() * width.value();
    const int row_step = conv.offset(0, 1, 0), column_step = conv.offset(0, 0, 1), channel_step = conv.channel_step();
    x += conv.offset(at.image, 0, 0);
    __syncthreads();
    for (int first = threadIdx.x; first < count; first += kAtOnce * kBlockThreads) {
      T values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int channel = first + i * kBlockThreads;
        const int column = left + width.split(channel), row = top + height.split(channel);
        const bool inside =
            channel < conv.channels && conv.windows.down.holds(row) && conv.windows.across.holds(column);
        values[i] = inside ? x[row * row_step + column * column_step + channel * channel_step] : T{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * kBlockThreads;
        if (index < count) tile[index + width.quotient(index) * (pitch - width.value())] = as_tf32(values[i]);
      }
    }
    __syncthreads();
  }
};

// A warp takes four rows of the square as left factors. The filters are so ordered that a lane's sums form packs.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    stem_output(Tiling tiling, const T* x, const float* w, T* y) {
  constexpr int kRows = kSide / kWarps, kColumns = kFilters / kStep, kPack = kPackSize<T>;
  extern __shared__ uint4 shared[];  // the weights [steps, kColumns / 2, lanes], as the lanes read them
  uint32_t* const weights = reinterpret_cast<uint32_t*>(shared);
  uint32_t *const places = weights + tiling.steps * kStep * kFilters, *const tile = places + tiling.steps * kStep;
  const Windows& windows = tiling.conv.windows;
  const int filters = tiling.conv.filters, lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const auto filter_of = [&](int t, int sum) {
    return tiling.first_filter() + (sum / kPack * 4 + t) * kPack + sum % kPack;
  };
#pragma unroll 8
  for (int i = threadIdx.x; i < tiling.steps * kStep * kFilters; i += kBlockThreads) {
    const int reader = i / 4 % kWarpSize, column = i / 128 % 4 * 2 + i / 2 % 2,
              k = i / 512 * kStep + i % 2 * 4 + reader % 4;
    const int filter = filter_of(reader / 8, 2 * column + reader / 4 % 2);
    weights[i] = filter < filters && k < tiling.depth ? as_tf32(narrow<T>(w[filter * tiling.depth + k])) : 0;
  }
  for (int k = threadIdx.x; k < tiling.steps * kStep; k += kBlockThreads) places[k] = tiling.place(k);

  const int first_row = threadIdx.x / kWarpSize * kRows, row_step = windows.down.stride * tiling.pitch;
  const uint32_t* corner = tile + first_row * row_step + g * windows.across.stride;
  for (int index = tiling.part(); index < tiling.squares; index += tiling.parts) {
    const Square at = tiling.square(index);
    tiling.load(at, x, tile);
    float sums[kRows][kColumns][4] = {};
#pragma unroll 1
    for (int step = 0; step < tiling.steps; ++step) {
      const uint32_t *near = corner + places[step * kStep + t], *far = corner + places[step * kStep + t + 4];
      uint32_t seen[kRows][4];
#pragma unroll
      for (int i = 0; i < kRows * 4; ++i)
        seen[i / 4][i % 4] = (i & 2 ? far : near)[i / 4 * row_step + i % 2 * 8 * windows.across.stride];
#pragma unroll
      for (int j = 0; j < kColumns; j += 2) {
        const uint4 two = shared[(step * kColumns + j) / 2 * kWarpSize + lane];
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          multiply_step(seen[i], two.x, two.y, sums[i][j]), multiply_step(seen[i], two.z, two.w, sums[i][j + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int row = at.top + first_row + i / 2, column = at.left + g + i % 2 * 8;
      if (row >= windows.down.count || column >= windows.across.count) continue;
      T* pixel = y + windows.window(at.image, row, column) * filters;
#pragma unroll
      for (int first = 0; first < 2 * kColumns; first += kPack) {
        float values[kPack];
#pragma unroll
        for (int j = 0; j < kPack; ++j) values[j] = sums[i / 2][(first + j) / 2][i % 2 * 2 + j % 2];
        if (filter_of(t, first) < filters) Pack<T>::rounded(values).store(pixel + filter_of(t, first));
      }
    }
  }
}

// The filters are the left factors' rows, so ordered that a lane reads its eight as packs of dY. A warp takes every
// fourth group of eight weights, and sums over all the pixels.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    stem_weight_gradient(Tiling tiling, const T* dy, const T* x, float* partial) {
  constexpr int kRows = kFilters / 16, kColumns = kMostDepth / kStep / kWarps, kPack = kPackSize<T>, kPacks = 8 / kPack;
  extern __shared__ uint4 shared[];
  uint32_t* const tile = reinterpret_cast<uint32_t*>(shared);
  const Windows& windows = tiling.conv.windows;
  const int filters = tiling.conv.filters, warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4,
            t = threadIdx.x % 4;
  const auto filter_of = [&](int i) { return tiling.first_filter() + (i / kPack * 8 + g) * kPack + i % kPack; };
  int places[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j)
    places[j] = tiling.place((j * kWarps + warp) * kStep + g) + t * windows.across.stride;

  struct Line {
    Pack<T> packs[kSide / 4][kPacks];  // of pixels t, t + 4, ...
  };
  const auto read_line = [&](const Square& at, int row) {
    const T* first = dy + windows.window(at.image, at.top + row, at.left + t) * filters;
    const int available = row < kSide && at.top + row < windows.down.count ? windows.across.count - at.left - t : 0;
    Line line;
#pragma unroll
    for (int i = 0; i < kSide / 4 * kPacks; ++i) {
      const int pixel = i / kPacks * 4, filter = filter_of(i % kPacks * kPack);
      line.packs[i / kPacks][i % kPacks] =
          pixel < available && filter < filters ? Pack<T>::load(first + pixel * filters + filter) : Pack<T>{};
    }
    return line;
  };

  float sums[kRows][kColumns][4] = {};
  for (int index = tiling.part(); index < tiling.squares; index += tiling.parts) {
    const Square at = tiling.square(index);
    // dY travels to the second-level cache while the tile loads.
    for (int i = threadIdx.x; i < kSide * kSide * kPacks; i += kBlockThreads) {
      const int row = at.top + i / kPacks / kSide, column = at.left + i / kPacks % kSide,
                filter = tiling.first_filter() + i % kPacks * 32;
      if (row >= windows.down.count || column >= windows.across.count || filter >= filters) continue;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(dy + windows.window(at.image, row, column) * filters + filter));
    }
    tiling.load(at, x, tile);
    Line next = read_line(at, 0);
#pragma unroll 1
    for (int row = 0; row < kSide; ++row) {
      const uint32_t* seen = tile + row * windows.down.stride * tiling.pitch;
      uint32_t left[kSide / kStep][kRows][4];
#pragma unroll
      for (int i = 0; i < kSide / 4 * 8; ++i) {
        const int pixel = i / 8, own = i % 8;
        left[pixel / 2][own / 2][pixel % 2 * 2 + own % 2] = as_tf32(next.packs[pixel][own / kPack].get(own % kPack));
      }
      next = read_line(at, row + 1);
#pragma unroll
      for (int step = 0; step < kSide / kStep; ++step) {
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          if (j > 0 && tiling.steps <= kWarps) break;
          const uint32_t* from = seen + places[j] + step * kStep * windows.across.stride;
          const uint32_t upper = from[0], lower = from[4 * windows.across.stride];
#pragma unroll
          for (int i = 0; i < kRows; ++i) multiply_step(left[step][i], upper, lower, sums[i][j]);
        }
      }
    }
  }
  partial += int64_t{tiling.part()} * filters * tiling.depth;
#pragma unroll
  for (int i = 0; i < kRows * kColumns * 4; ++i) {
    const int row = i / 4 / kColumns, j = i / 4 % kColumns, filter = filter_of(2 * row + i / 2 % 2);
    const int k = (j * kWarps + warp) * kStep + 2 * t + i % 2;
    if (filter < filters && k < tiling.depth) partial[filter * tiling.depth + k] = sums[row][j][i % 4];
  }
}

template <class T>
bool suits(const Convolution& conv, const T* outputs) {
  constexpr int kMostFilters = 1 << 16;
  const auto fits = [](const Slide& s) { return s.dilation == 1 && s.stride <= kMostStride && s.taps <= kMostTaps; };
  if (!fits(conv.windows.down) || !fits(conv.windows.across) || conv.groups > 1 || conv.channels > kMostChannels)
    return false;
  if (conv.depth() > kMostDepth || conv.filters % kPackSize<T> || conv.filters > kMostFilters) return false;
  if (conv.offset(1, 0, 0) > INT32_MAX || !is_aligned(outputs) || (sizeof(T) == 4 && !conv.tf32)) return false;
  cudaFuncAttributes compiled;
  Cuda::check_cuda(cudaFuncGetAttributes(&compiled, stem_output<T>));
  return compiled.ptxVersion >= 80;
}

}  // namespace

template <class T>
bool thin_output(Cuda& call, const Convolution& conv, const T* x, const float* w, T* y) {
  if (!suits(conv, y)) return false;
  const Tiling tiling(conv);
  const int words = tiling.steps * kStep * (kFilters + 1) + tiling.tile_words();
  call.launch_with_shared(stem_output<T>, tiling.parts * tiling.chunks, kBlockThreads, 4 * words, tiling, x, w, y);
  return true;
}

template <class T>
bool thin_weight_gradient(Cuda& call, const Convolution& conv, const T* dy, const T* x, float* d_w) {
  if (!suits(conv, dy)) return false;
  const Tiling tiling(conv);
  const Layout layout{1, tiling.parts, conv.filters * conv.depth(), 1};
  float* partial = call.scratch<float>(layout.large_size());
  call.launch_with_shared(stem_weight_gradient<T>, tiling.parts * tiling.chunks, kBlockThreads, 4 * tiling.tile_words(),
                          tiling, dy, x, partial);
  add_parts(call, layout, partial, Sums<float>{d_w});
  return true;
}

#define INSTANTIATE(T)                                                              \
  template bool thin_output(Cuda&, const Convolution&, const T*, const float*, T*); \
  template bool thin_weight_gradient(Cuda&, const Convolution&, const T*, const T*, float*);
INSTANTIATE(float)
INSTANTIATE(Float16)
INSTANTIATE(BFloat16)

}  // namespace ort_ops::cuda
