#include "ops/attention/launch.cuh"

namespace ort_ops::attention {

template struct Tiled<HalfCore<Float16>>;
template struct Tiled<HalfCore<BFloat16>>;

}  // namespace ort_ops::attention
