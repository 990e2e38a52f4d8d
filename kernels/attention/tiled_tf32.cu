#include "attention/launch.cuh"

template struct ort_ops::attention::Tiled<ort_ops::attention::Tf32Core>;
