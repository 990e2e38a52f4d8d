#include "primitives/cuda/tf32x3/product.cuh"

#include <algorithm>

#include "primitives/cuda/tf32x3/kernel.cuh"

namespace ort_ops::cuda::tf32x3 {
namespace {

// The kernels exist as Hopper's machine code alone, which a driver can be told to ignore.
bool has_kernels() {
  cudaFuncAttributes ignored;
  if (Cuda::generation() != 9) return false;
  if (cudaFuncGetAttributes(&ignored, split_factor) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

bool is_readable(const Patches& left, bool transposed) {
  const auto& [images, down, across] = left.windows;
  const bool is_padded = down.before || down.after || across.before || across.after;
  if (transposed && is_padded && left.channels % kWarpRows) return false;
  return is_aligned(left.data) && left.pitch % 4 == 0 && (left.windows.taps() == 1 || left.channels % 4 == 0);
}

template <int kColumns, class Reader>
void launch_tiles(Cuda& call, const Product& product, const Schedule& schedule, const Parts& right,
                  const Results& results) {
  constexpr int kThreads = groups_for(kColumns) * kGroupThreads;
  call.launch_with_shared(multiply_tf32x3<kColumns, Reader>, lesser(schedule.pieces, Cuda::processors()),
                          kThreads + kGroupThreads, sizeof(Ring<kColumns>) + kFactorAlignment, schedule,
                          Image(product.left), product.depth, right, results);
  if (schedule.cut_pieces() == 0) return;
  call.launch(add_cut_tiles<Reader>, schedule.cut_tiles.value() * kColumns / kBand * 2, kThreads, schedule, results);
}

template <class Reader>
auto launcher_for(int tile_columns) {
  if (tile_columns == 64) return launch_tiles<64, Reader>;
  return tile_columns == 96 ? launch_tiles<96, Reader> : launch_tiles<128, Reader>;
}

}  // namespace

bool suits(const Product& product) {
  constexpr double kLeastWork = 2.5e8;  // multiply-adds
  constexpr int64_t kLongestSide = 1 << 30;
  const double work = double(product.rows) * product.columns * product.depth;
  if (work < kLeastWork || product.rows < 64 || lesser(product.columns, product.depth) < 32) return false;
  if (std::max({product.rows, product.columns, product.depth}) > kLongestSide) return false;
  return is_readable(product.left, product.left_transposed) && has_kernels();
}

// A deep product is taken in slices, which bounds the right factor's copy.
void multiply(Cuda& call, const Product& product) {
  constexpr int64_t kMostCopiedElements = 16 << 20;
  const int all_layers = ceil_div(product.depth, kLayer);
  const int slices = ceil_div(all_layers, greater(kMostCopiedElements / kLayer / product.columns, 1));
  const int layers = ceil_div(all_layers, slices);
  Schedule schedule = Schedule::fastest(product.rows, product.columns, layers, Cuda::processors());
  const int columns = schedule.across.value() * schedule.tile_columns, bands = columns / kBand;
  Parts right{call.scratch<uint4>(int64_t{layers} * 2 * columns * kHeld), columns, 0};
  Results results(product,
                  call.scratch<float4>(schedule.cut_pieces() * schedule.tile_rows * schedule.tile_columns / 4));
  const auto launch = product.left_transposed ? launcher_for<ColumnReader>(schedule.tile_columns)
                                              : launcher_for<RowReader>(schedule.tile_columns);
  for (int first = 0; first < all_layers; first += layers) {
    schedule.first_layer = right.first_layer = first;
    call.launch(split_factor, ceil_div(layers * bands, kSplittingWarps), kSplittingWarps * kWarpSize, product.right,
                product.right_places, product.columns, product.depth, bands, layers * bands, right);
    launch(call, product, schedule, right, results);
    results.target.addend = results.target.data, results.target.bias = nullptr;
  }
}

}  // namespace ort_ops::cuda::tf32x3
