// How the factors reach the cores: the left straight from global memory into registers, and the right through a copy
// that is split and laid out as shared memory needs it.
//
// The order of a layer's terms, and of a warp's rows and columns, is ours to choose. It is such that a lane's accesses
// are wide. Lane 4 g + t holds two rows, and the columns 4 t to 4 t + 3 of every 16.
#pragma once

#include "primitives/cuda/tf32x3/instructions.cuh"
#include "primitives/cuda/tf32x3/product.cuh"

namespace ort_ops::cuda::tf32x3 {

// The depth is taken in layers of 32 terms, of which a lane holds 8.
constexpr int kLayer = 32, kHeld = 8, kWarpRows = 16, kBand = 16;

// Which term of a layer the lanes with this t hold as their ith.
__device__ __forceinline__ int term_of(int t, int i) { return i / 4 * 16 + 4 * t + i % 4; }

struct Held {
  float values[2][kHeld];
};

// A window's first pixel, or how far on a tap is. Pixels wrap around while they are outside the image.
struct Offset {
  unsigned pixel;
  int row, column;
};

// `Patches`, made ready for the device.
struct Image {
  Patches patches;
  Divisor<int> down, across, taps_across, channels;
  int windows, width;

  explicit Image(const Patches& given)
      : patches(given),
        down(given.windows.down.count),
        across(given.windows.across.count),
        taps_across(given.windows.across.taps),
        channels(given.channels),
        windows(given.windows.count()),
        width(given.windows.taps() * given.channels) {}

  __device__ Offset corner(int window) const {
    const Slide &rows = patches.windows.down, &columns = patches.windows.across;
    const int column = columns.position(across.split(window), 0), row = rows.position(down.split(window), 0);
    return {(unsigned(window) * rows.size + row) * columns.size + column, row, column};
  }

  __device__ Offset tap(int index) const {
    const Slide &rows = patches.windows.down, &columns = patches.windows.across;
    const int column = taps_across.split(index) * columns.dilation, row = index * rows.dilation;
    return {unsigned(row) * columns.size + column, row, column};
  }

  __device__ bool holds(const Offset& corner, const Offset& tap) const {
    return (unsigned(corner.row) + tap.row < patches.windows.down.size) &
           (unsigned(corner.column) + tap.column < patches.windows.across.size);
  }
};

// A reader serves the 16 rows of a warp. Rows past the end repeat others, and terms past the end are arbitrary.
class RowReader {
 public:
  __device__ static int row_of(int half) { return lane_index() / 4 + 8 * half; }

  __device__ RowReader(const Image& image, int top)
      : corners_{image.corner(lesser(top + row_of(0), image.windows - 1)),
                 image.corner(lesser(top + row_of(1), image.windows - 1))} {}

  __device__ Held read(const Image& image, int layer) const {
    Held held;
#pragma unroll
    for (int i = 0; i < kHeld; i += 4) {
      int index = layer * kLayer + term_of(lane_index() % 4, i);
      const bool exists = index < image.width;
      const float* first = image.patches.data + image.channels.split(index);
      const Offset tap = image.tap(index);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* from = first + uint64_t{corners_[half].pixel + tap.pixel} * unsigned(image.patches.pitch);
        float4 quad{};
        if (exists & image.holds(corners_[half], tap)) quad = __ldg(reinterpret_cast<const float4*>(from));
        float* to = held.values[half] + i;
        to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
      }
    }
    return held;
  }

 private:
  Offset corners_[2];
};

// For a transposed factor, whose terms are windows. Each lane finds one of them for the whole warp, and tests it for
// padding with the tap of the warp's first row. So a warp's rows must share a tap, unless there is no padding.
class ColumnReader {
 public:
  __device__ static int row_of(int half) { return lane_index() / 4 * 2 + half; }

  __device__ ColumnReader(const Image& image, int top) {
    const int last_pair = (image.width - 1) / 2 * 2;
    int own = lesser(top + row_of(0), last_pair);
    const int channel = image.channels.split(own);
    tap_ = image.tap(image.channels.quotient(lesser(top, last_pair)));
    first_ = image.patches.data + int64_t{image.tap(own).pixel - tap_.pixel} * image.patches.pitch + channel;
  }

  __device__ Held read(const Image& image, int layer) const {
    const int window = layer * kLayer + lane_index();
    const Offset corner = image.corner(lesser(window, image.windows - 1));
    const int found = image.holds(corner, tap_) ? int(corner.pixel + tap_.pixel) : -1;
    Held held;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int pixel = __shfl_sync(kAllLanes, found, term_of(lane_index() % 4, i));
      float2 pair{};
      if (pixel >= 0) pair = __ldg(reinterpret_cast<const float2*>(first_ + int64_t{pixel} * image.patches.pitch));
      held.values[0][i] = pair.x, held.values[1][i] = pair.y;
    }
    return held;
  }

 private:
  Offset tap_;
  const float* first_;
};

// The right factor's copy: [layers, large or small, columns, 8 chunks].
struct Parts {
  uint4* chunks;
  int columns;  // of whole tiles
  int first_layer;

  __device__ uint4* at(int layer, int part, int column) const {
    return chunks + (int64_t{2 * (layer - first_layer) + part} * columns + column) * kHeld;
  }
};

constexpr int kSplittingWarps = 4;

// A warp takes one band of 16 columns in one layer. Columns past the end repeat the last, and terms past the end are 0.
static __global__ void __launch_bounds__(kSplittingWarps* kWarpSize)
    split_factor(const float* right, Places places, int columns, int depth, Divisor<int> bands, int warps,
                 Parts parts) {
  int layer = blockIdx.x * kSplittingWarps + threadIdx.x / kWarpSize;
  if (layer >= warps) return;
  const int first = bands.split(layer) * kBand, quarter = lane_index() / kHeld, chunk = lane_index() % kHeld;
  layer += parts.first_layer;
  Words<4> words[4] = {};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int term = layer * kLayer + term_of(t, chunk);
    const float* row = right + places.of_row(term);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = lesser(first + 4 * quarter + i, columns - 1);
      if (term < depth) words[i].words[t] = __float_as_uint(__ldg(row + column * places.column_step));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto [large, small] = Tf32x3Core::prepare(words[i]);
    const int column = first + i / 2 * 8 + 2 * quarter + i % 2, place = swizzled(column, chunk);
    parts.at(layer, 0, column)[place] = {large.words[0], large.words[1], large.words[2], large.words[3]};
    parts.at(layer, 1, column)[place] = {small.words[0], small.words[1], small.words[2], small.words[3]};
  }
}

}  // namespace ort_ops::cuda::tf32x3
