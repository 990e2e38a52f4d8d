#include "ops/attention/launch.cuh"

namespace ort_ops::attention {

template struct Tiled<Tf32Core>;
template struct Tiled<Tf32x3Core>;

}  // namespace ort_ops::attention
