#include "common/launch.cuh"
#include "expert_cache/expert_cache.h"

namespace narrowcast {

void* allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable);
  if (status == cudaErrorMemoryAllocation) return cudaGetLastError(), nullptr;
  check(status);
  return memory;
}

void free_pinned(void* memory) {
  // Kernels may still read it. Errors are ignored, since the process may be ending.
  cudaDeviceSynchronize();
  cudaFreeHost(memory);
}

}  // namespace narrowcast
