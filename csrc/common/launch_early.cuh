// Launches a kernel that starts while the one before it still runs, and loads what does not depend on that
// one.
//
// Every block waits before it writes or returns, so a kernel's end implies the end of all before it. Weights
// are loaded as the first to leave L2, which keeps there the small things that a step is waiting for.
#pragma once

#include "common/launch.cuh"
#include "common/ptx/grid.cuh"

namespace narrowcast {

template <typename... Parameters>
cudaFuncAttributes attributes_of(void (*kernel)(Parameters...)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes;
}

template <typename... Parameters, typename... Arguments>
void launch_early(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
  const cudaFuncAttributes compiled = attributes_of(kernel);
  // Kernels share an SM only if they split its L1 and shared memory alike.
  if (compiled.preferredShmemCarveout != cudaSharedmemCarveoutMaxShared) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  }
  if (compiled.maxDynamicSharedSizeBytes < grid.shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  grid.starts_early = compiled.ptxVersion >= 90;
  launch(kernel, grid, stream, arguments...);
}

}  // namespace narrowcast
