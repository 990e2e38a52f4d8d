#include "ops/batch_norm/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/channel_columns.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kFinishThreads = 128;

// A block merges one channel's records, in a fixed order.
template <class Record, class Outputs>
__global__ void finish_channels(const Record* partial, int parts, Outputs outputs) {
  __shared__ Record all[kFinishThreads];
  const Record* own = partial + int64_t{blockIdx.x} * parts;
  Record merged{};
#pragma unroll 4
  for (int part = threadIdx.x; part < parts; part += kFinishThreads) merged.merge(own[part]);
  for (int half = kFinishThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) all[threadIdx.x] = merged;
    __syncthreads();
    if (threadIdx.x < half) merged.merge(all[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) outputs.set(blockIdx.x, merged);
}

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads)
    measure_rows(Columns<kSize> columns, const T* x, Moments<Wide<T>>* partial) {
  using A = Wide<T>;
  using Row = Lanes<T, kSize>;
  A count = 0, sums[kSize] = {}, squares[kSize] = {};
  Row origin{};
  const auto add = [&](int64_t, const Row& row) {
    if (count++ == 0) origin = row;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const A distance = row[i] - origin[i];
      sums[i] += distance, squares[i] += distance * distance;
    }
  };
  columns.template walk<4, true>([&](int64_t at) { return Row::load(x + at); }, add);
  Moments<A> found[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) found[i] = Moments<A>::around(origin[i], count, sums[i], squares[i]);
  columns.fold(found, partial);
}

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads)
    normalise_rows(Columns<kSize> columns, Normaliser<Wide<T>> norm, const T* x, const T* residual, T* y) {
  using A = Wide<T>;
  using Row = Lanes<T, kSize>;
  struct Rows {
    Row x, residual;
  };
  Affine<A> affine[kSize];
  columns.fetch(affine, [&](int64_t c) { return Affine<A>::of(norm, c); });
  const auto load = [&](int64_t at) { return Rows{Row::load(x + at), residual ? Row::load(residual + at) : Row{}}; };
  columns.template walk<4, false>(load, [&](int64_t at, const Rows& rows) {
    A values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const A sum = affine[i](rows.x[i]) + rows.residual[i];
      values[i] = norm.relu ? where_positive(sum, sum) : sum;
    }
    Row::store(values, y + at);
  });
}

template <class T, int kSize>
struct UpstreamRows {
  using Row = Lanes<T, kSize>;
  Row first, second, x, y;

  __device__ static UpstreamRows load(const Upstream<T>& from, int64_t at) {
    const auto given = [&](const T* data) { return data ? Row::load(data + at) : Row{}; };
    return {Row::load(from.first + at), given(from.second), given(from.x), given(from.y)};
  }

  __device__ Wide<T> gradient(const Upstream<T>& from, const Affine<Wide<T>>& affine, int i) const {
    const Wide<T> sum = first[i] + second[i];
    return from.norm.relu ? where_positive(from.y ? y[i] : affine(x[i]), sum) : sum;
  }
};

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads)
    sum_gradient_rows(Columns<kSize> columns, Upstream<T> upstream, GradientSums<Wide<T>>* partial, T* d_residual,
                      T* d_x) {
  using A = Wide<T>;
  using Rows = UpstreamRows<T, kSize>;
  Affine<A> affine[kSize];
  columns.fetch(affine, [&](int64_t c) { return Affine<A>::of(upstream.norm, c); });
  GradientSums<A> sums[kSize] = {};
  const auto add = [&](int64_t at, const Rows& rows) {
    A values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = rows.gradient(upstream, affine[i], i);
      sums[i].merge({values[i], values[i] * (rows.x[i] - affine[i].mean)});
    }
    if (d_residual) Rows::Row::store(values, d_residual + at);
    if (!d_x) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= affine[i].gain;
    Rows::Row::store(values, d_x + at);
  };
  columns.template walk<3, true>([&](int64_t at) { return Rows::load(upstream, at); }, add);
  if (partial) columns.fold(sums, partial);
}

template <class T, int kSize>
__global__ void __launch_bounds__(kColumnThreads)
    spread_gradient_rows(Columns<kSize> columns, Upstream<T> upstream, ThroughStatistics<Wide<T>> through, T* d_x) {
  using A = Wide<T>;
  using Rows = UpstreamRows<T, kSize>;
  struct Channel {
    Affine<A> affine;
    A slope, offset;
  } mine[kSize];
  columns.fetch(
      mine, [&](int64_t c) { return Channel{Affine<A>::of(upstream.norm, c), through.slope(c), through.offset(c)}; });
  const auto spread = [&](int64_t at, const Rows& rows) {
    A values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto& [affine, slope, offset] = mine[i];
      values[i] = rows.gradient(upstream, affine, i) * affine.gain + ((rows.x[i] - affine.mean) * slope + offset);
    }
    Rows::Row::store(values, d_x + at);
  };
  columns.template walk<3, false>([&](int64_t at) { return Rows::load(upstream, at); }, spread);
}

}  // namespace
}  // namespace cuda

using namespace cuda;

template <class T>
void measure_channels(Cuda& call, ChannelRows size, const T* x, const StatisticsOutputs<Wide<T>>& outputs) {
  using Record = Moments<Wide<T>>;
  with_lanes<T>(size.channels, {x}, [&](auto lanes) {
    const auto kernel = measure_rows<T, lanes.value>;
    const Columns<lanes.value> columns(size, kernel);
    Record* partial = call.scratch<Record>(size.channels * columns.parts);
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, x, partial);
    call.launch(finish_channels<Record, StatisticsOutputs<Wide<T>>>, size.channels, kFinishThreads, partial,
                columns.parts, outputs);
  });
}

template <class T>
void normalise(Cuda& call, ChannelRows size, const Normaliser<Wide<T>>& norm, const T* x, const T* residual, T* y) {
  with_lanes<T>(size.channels, {x, residual, y}, [&](auto lanes) {
    const auto kernel = normalise_rows<T, lanes.value>;
    const Columns<lanes.value> columns(size, kernel);
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, norm, x, residual, y);
  });
}

template <class T>
void sum_gradient(Cuda& call, ChannelRows size, const Upstream<T>& from, const ParameterGradients<Wide<T>>& parameters,
                  T* d_residual, T* d_x) {
  using Record = GradientSums<Wide<T>>;
  with_lanes<T>(size.channels, {from.first, from.second, from.x, from.y, d_residual, d_x}, [&](auto lanes) {
    const auto kernel = sum_gradient_rows<T, lanes.value>;
    const Columns<lanes.value> columns(size, kernel);
    Record* partial = call.scratch<Record>(parameters.d_scale || parameters.d_bias ? size.channels * columns.parts : 0);
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, from, partial, d_residual, d_x);
    if (!partial) return;
    call.launch(finish_channels<Record, ParameterGradients<Wide<T>>>, size.channels, kFinishThreads, partial,
                columns.parts, parameters);
  });
}

template <class T>
void spread_gradient(Cuda& call, ChannelRows size, const Upstream<T>& from, const ThroughStatistics<Wide<T>>& through,
                     T* d_x) {
  with_lanes<T>(size.channels, {from.first, from.second, from.x, from.y, d_x}, [&](auto lanes) {
    const auto kernel = spread_gradient_rows<T, lanes.value>;
    const Columns<lanes.value> columns(size, kernel);
    call.launch(kernel, columns.blocks(), kColumnThreads, columns, from, through, d_x);
  });
}

static const Registration<Cuda, BatchStatistics, BatchNorm, BatchNormGrad> registration;

}  // namespace ort_ops
