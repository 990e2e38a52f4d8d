#include "ops/batch_norm/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/channel_strips.h"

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
template <class A>
const A* read_upstream(const Upstream<A>& from, const Affines<A> affine, const Patch& patch, int64_t at,
                       Strip<A>& gradient) {
  const int width = patch.width;
  const A *first = read_strip(from.first, at), *x = read_strip(from.x, at);
  const A *second = read_strip(from.second, at), *y = read_strip(from.y, at);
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

// A band is read twice while it is in the cache: for a rough mean, and for the distances from that.
template <class A>
void measure_strips(Cpu& call, ChannelRows size, const A* x, const StatisticsOutputs<A>& outputs) {
  auto* partial = call.scratch<Moments<double>>(ceil_div(size.rows, kBandRows) * size.channels);
  for_patches(call, size, [&](const Patch patch) {
    Strip<A> origins = {}, sums = {}, squares = {};
    const A count = patch.end - patch.begin, share = 1 / count;
    run_strips<A>([&] {
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const A* values = read_strip(x, row * size.channels + patch.channel);
        write_strip(origins, patch.width, [&](int i) { return origins[i] + values[i] * share; });
      }
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const A* values = read_strip(x, row * size.channels + patch.channel);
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

template <class A>
void normalise_strips(Cpu& call, ChannelRows size, const Normaliser<A>& norm, const A* x, const A* residual, A* y) {
  const Affines<A> affine(call, size.channels, norm);
  const A floor = norm.relu ? 0 : -INFINITY;
  for_patches(call, size, [&](const Patch patch) {
    run_strips<A>([=] {
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const int64_t at = row * size.channels + patch.channel;
        const A *values = read_strip(x, at), *more = read_strip(residual, at);
        write_strip(y + at, patch.width,
                    [=](int i) { return greater(affine(patch.channel + i, values[i]) + more[i], floor); });
      }
    });
  });
}

template <class A>
void sum_strips(Cpu& call, ChannelRows size, const Upstream<A>& from, const ParameterGradients<A>& parameters,
                A* d_residual, A* d_x) {
  const Affines<A> affine(call, size.channels, from.norm);
  auto* partial = call.scratch<GradientSums<double>>(ceil_div(size.rows, kBandRows) * size.channels);
  for_patches(call, size, [&](const Patch patch) {
    run_strips<A>([=] {
      Strip<A> gradient, plain = {}, centred = {};
      const A *mean = affine.mean + patch.channel, *gain = affine.gain + patch.channel;
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const int64_t at = row * size.channels + patch.channel;
        const A* x = read_upstream(from, affine, patch, at, gradient);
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

template <class A>
void spread_strips(Cpu& call, ChannelRows size, const Upstream<A>& from, const ThroughStatistics<A>& through, A* d_x) {
  const Affines<A> affine(call, size.channels, from.norm);
  const A* slope = per_channel(call, size.channels, [&](int64_t c) { return through.slope(c); });
  const A* offset = per_channel(call, size.channels, [&](int64_t c) { return through.offset(c); });
  for_patches(call, size, [&](const Patch patch) {
    run_strips<A>([=] {
      Strip<A> gradient;
      for (int64_t row = patch.begin; row < patch.end; ++row) {
        const int64_t at = row * size.channels + patch.channel;
        const A* x = read_upstream(from, affine, patch, at, gradient);
        write_strip(d_x + at, patch.width, [&](int i) {
          const int64_t c = patch.channel + i;
          return gradient[i] * affine.gain[c] + ((x[i] - affine.mean[c]) * slope[c] + offset[c]);
        });
      }
    });
  });
}

}  // namespace

template <class T>
Upstream<Wide<T>> widened(Widened<T>& wide, const Upstream<T>& from, int64_t count) {
  return {wide.input(from.first, count), wide.input(from.second, count), wide.input(from.x, count),
          wide.input(from.y, count), from.norm};
}

template <class T>
void measure_channels(Cpu& call, ChannelRows size, const T* x, const StatisticsOutputs<Wide<T>>& outputs) {
  measure_strips(call, size, Widened<T>(call).input(x, size.rows * size.channels), outputs);
}

template <class T>
void normalise(Cpu& call, ChannelRows size, const Normaliser<Wide<T>>& norm, const T* x, const T* residual, T* y) {
  Widened<T> wide(call);
  const int64_t count = size.rows * size.channels;
  normalise_strips(call, size, norm, wide.input(x, count), wide.input(residual, count), wide.output(y, count));
  wide.finish();
}

template <class T>
void sum_gradient(Cpu& call, ChannelRows size, const Upstream<T>& from, const ParameterGradients<Wide<T>>& parameters,
                  T* d_residual, T* d_x) {
  Widened<T> wide(call);
  const int64_t count = size.rows * size.channels;
  sum_strips(call, size, widened(wide, from, count), parameters, wide.output(d_residual, count),
             wide.output(d_x, count));
  wide.finish();
}

template <class T>
void spread_gradient(Cpu& call, ChannelRows size, const Upstream<T>& from, const ThroughStatistics<Wide<T>>& through,
                     T* d_x) {
  Widened<T> wide(call);
  const int64_t count = size.rows * size.channels;
  spread_strips(call, size, widened(wide, from, count), through, wide.output(d_x, count));
  wide.finish();
}

static const Registration<Cpu, BatchStatistics, BatchNorm, BatchNormGrad> registration;

}  // namespace ort_ops
