#include <cuda.h>

#include "ops/region/definition.h"
#include "plugin/registry.h"
#include "primitives/cuda/device.cuh"
#include "vendor/driver.cuh"

namespace ort_ops::region {

void run_region(Cuda& call, const Definition& definition, Bound& bound) {
  static const auto launch_kernel = ORT_OPS_DRIVER(cuLaunchKernel);
  bound.each_launch(definition, [&](const Launch& launch, int64_t blocks, void** parameters) {
    if (blocks > INT32_MAX) fail("The tensors are too large for one CUDA launch.");
    const auto function = static_cast<CUfunction>(launch.function);
    if (const int error =
            launch_kernel(function, blocks, 1, 1, launch.threads, 1, 1, 0, call.stream(), parameters, 0)) {
      Cuda::check_cuda(cudaError_t(error));
    }
  });
}

static const UntypedRegistration<Cuda, Region> registration;

}  // namespace ort_ops::region
