#include "batch_norm/strips.h"
#include "common/registry.h"

namespace ort_ops {

using namespace cpu;

namespace {

// Merges the bands' records [bands, channels] in order and in float64, and calls `finish(channel, record)`.
template <class Record, class Finish>
void merge_bands(Cpu& call, ChannelRows size, const Record* partial, const Finish& finish) {
  constexpr int kGroup = 16;
  const int64_t bands = ceil_div(size.rows, kBandRows);
  call.parallel_for(ceil_div(size.channels, kGroup), (bands + 1) * kGroup * 8, [&](int64_t first, int64_t last) {
    for (int64_t channel = first * kGroup; channel < last * kGroup; channel += kGroup) {
      const int width = lesser(kGroup, size.channels - channel);
      Record merged[kGroup] = {};
      for (int64_t band = 0; band < bands; ++band) {
        for (int i = 0; i < width; ++i) merged[i].merge(partial[band * size.channels + channel + i]);
      }
      for (int i = 0; i < width; ++i) finish(channel + i, merged[i]);
    }
  });
}

// Fills `gradient` for one row of a patch, and returns that row of X.
template <class T, class A>
const A* read_upstream(const Upstream<T>& from, const Affines<A> affine, const Patch& patch, int64_t at,
                       Strip<A>& gradient, Strip<A>& x_buffer) {
  Strip<A> buffers[3];
  const int width = patch.width;
  const A *first = read_strip(from.first, at, width, buffers[0]), *x = read_strip(from.x, at, width, x_buffer);
  const A *second = read_strip(from.second, at, width, buffers[1]), *y = read_strip(from.y, at, width, buffers[2]);
  if (!from.norm.relu) {
    write_strip(gradient, width, [&](int i) { return first[i] + second[i]; });
  } else if (from.y) {
    write_strip(gradient, width, [&](int i) { return where_positive(y[i], first[i] + second[i]); });
  } else {
    write_strip(gradient, width,
                [&](int i) { return where_positive(affine(patch.channel + i, x[i]), first[i] + second[i]); });
  }
  return x;
}

}  // namespace

// A band is read twice while it is in the cache: for a rough mean, and for the distances from that.
template <class T>
void measure_channels(Cpu& call, ChannelRows size, const T* x, const StatisticsOutputs<Wide<T>>& outputs) {
  using A = Wide<T>;
  auto* partial = call.scratch<Moments<double>>(ceil_div(size.rows, kBandRows) * size.channels);
  for_patches(call, size, [&](const Patch patch) {
    Strip<A> buffer, origins = {}, sums = {}, squares = {};
    const A count = patch.end - patch.begin, share = 1 / count;
    vectorized([&] {
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const A* values = read_strip(x, row * size.channels + patch.channel, patch.width, buffer);
        write_strip(origins, patch.width, [&](int i) { return origins[i] + values[i] * share; });
      }
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const A* values = read_strip(x, row * size.channels + patch.channel, patch.width, buffer);
#pragma GCC ivdep
        for (int i = 0; i < patch.width; ++i) {
          const A distance = values[i] - origins[i];
          sums[i] += distance, squares[i] += distance * distance;
        }
      }
    });
    auto* found = partial + patch.part * size.channels + patch.channel;
    for (int i = 0; i < patch.width; ++i) found[i] = Moments<double>::around(origins[i], count, sums[i], squares[i]);
  });
  merge_bands(call, size, partial, [&](int64_t channel, const Moments<double>& found) {
    outputs.set(channel, {A(found.count), A(found.mean), A(found.squares)});
  });
}

template <class T>
void normalise(Cpu& call, ChannelRows size, const Normaliser<Wide<T>>& norm, const T* x, const T* residual, T* y) {
  using A = Wide<T>;
  const Affines<A> affine(call, size.channels, norm);
  const A floor = norm.relu ? 0 : -INFINITY;
  for_patches(call, size, [&](const Patch patch) {
    vectorized([=] {
      Strip<A> buffers[2];
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const int64_t at = row * size.channels + patch.channel;
        const A *values = read_strip(x, at, patch.width, buffers[0]),
                *more = read_strip(residual, at, patch.width, buffers[1]);
        write_strip(y + at, patch.width,
                    [=](int i) { return greater(affine(patch.channel + i, values[i]) + more[i], floor); });
      }
    });
  });
}

template <class T>
void sum_gradient(Cpu& call, ChannelRows size, const Upstream<T>& from, const ParameterGradients<Wide<T>>& parameters,
                  T* d_residual, T* d_x) {
  using A = Wide<T>;
  const Affines<A> affine(call, size.channels, from.norm);
  auto* partial = call.scratch<GradientSums<double>>(ceil_div(size.rows, kBandRows) * size.channels);
  for_patches(call, size, [&](const Patch patch) {
    vectorized([=] {
      Strip<A> gradient, buffer, plain = {}, centred = {};
      const A *mean = affine.mean + patch.channel, *gain = affine.gain + patch.channel;
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const int64_t at = row * size.channels + patch.channel;
        const A* x = read_upstream(from, affine, patch, at, gradient, buffer);
#pragma GCC ivdep
        for (int i = 0; i < patch.width; ++i) plain[i] += gradient[i], centred[i] += gradient[i] * (x[i] - mean[i]);
        if (d_residual) write_strip(d_residual + at, patch.width, [&](int i) { return gradient[i]; });
        if (d_x) write_strip(d_x + at, patch.width, [&](int i) { return gradient[i] * gain[i]; });
      }
      auto* found = partial + patch.part * size.channels + patch.channel;
      for (int i = 0; i < patch.width; ++i) found[i] = {plain[i], centred[i]};
    });
  });
  merge_bands(call, size, partial, [&](int64_t channel, const GradientSums<double>& sums) {
    parameters.set(channel, {A(sums.plain), A(sums.centred)});
  });
}

template <class T>
void spread_gradient(Cpu& call, ChannelRows size, const Upstream<T>& from, const ThroughStatistics<Wide<T>>& through,
                     T* d_x) {
  using A = Wide<T>;
  const Affines<A> affine(call, size.channels, from.norm);
  const A* slope = per_channel(call, size.channels, [&](int64_t c) { return through.slope(c); });
  const A* offset = per_channel(call, size.channels, [&](int64_t c) { return through.offset(c); });
  for_patches(call, size, [&](const Patch patch) {
    vectorized([=] {
      Strip<A> gradient, buffer;
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const int64_t at = row * size.channels + patch.channel;
        const A* x = read_upstream(from, affine, patch, at, gradient, buffer);
        write_strip(d_x + at, patch.width, [&](int i) {
          const int64_t c = patch.channel + i;
          return gradient[i] * affine.gain[c] + ((x[i] - affine.mean[c]) * slope[c] + offset[c]);
        });
      }
    });
  });
}

static const Registration<Cpu, BatchStatistics, BatchNorm, BatchNormGrad> registration;

}  // namespace ort_ops
