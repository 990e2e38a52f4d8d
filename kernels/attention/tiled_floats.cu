#include "attention/launch.cuh"

namespace ort_ops::attention {

template struct Tiled<Tf32Core>;
template struct Tiled<SplitCore>;

}  // namespace ort_ops::attention
