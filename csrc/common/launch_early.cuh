// Launches a kernel that starts while the one before it still runs, and loads what does not depend on that
// one.
//
// Every block waits before it writes or returns, so a kernel's end implies the end of all before it. Weights
// are loaded as the first to leave L2, which keeps there the small things that a step is waiting for.
#pragma once

#include "common/attributes.cuh"
#include "common/ptx/grid.cuh"

namespace narrowcast {

template <typename... Parameters, typename... Arguments>
void launch_early(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
  // Kernels share an SM only if they split its L1 and shared memory alike.
  const int ptx_version = set_attribute_once(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                             cudaSharedmemCarveoutMaxShared);
  if (grid.shared_bytes > 0 && attributes_of(kernel).maxDynamicSharedSizeBytes < grid.shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  grid.starts_early = ptx_version >= 90;
  launch(kernel, grid, stream, arguments...);
}

}  // namespace narrowcast
