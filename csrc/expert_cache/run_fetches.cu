// Copies the listed experts to the GPU: a hit from the cache, and a miss from pinned host memory, into the
// cache as well. A row of blocks takes one tensor of one expert. Bound by the host link.
//
// Each expert goes to its own index of a tensor as large as the layer's, hits too. That costs a copy within
// the GPU, but the GEMMs then run exactly as on a resident layer.
#include "common/launch.cuh"
#include "expert_cache/expert_cache.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 256, kBlocks = 32;
constexpr int kBatch = 4;  // loads in flight per thread

template <typename Piece>
__device__ void copy(const char* source, char* target, char* also, int64_t bytes) {
  const int64_t pieces = bytes / sizeof(Piece);
  for (int64_t first = blockIdx.x * kBatch * kThreads + threadIdx.x; first < pieces;
       first += kBlocks * kBatch * kThreads) {
    Piece batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < pieces)
        batch[i] = reinterpret_cast<const Piece*>(source)[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads >= pieces) break;
      reinterpret_cast<Piece*>(target)[first + i * kThreads] = batch[i];
      if (also) reinterpret_cast<Piece*>(also)[first + i * kThreads] = batch[i];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    fetch_kernel(const Fetch* fetches, const __grid_constant__ ExpertTensors tensors) {
  const auto [expert, slot, is_hit] = fetches[blockIdx.y / tensors.count];
  if (expert < 0) return;
  const ExpertTensor& tensor = tensors.at[blockIdx.y % tensors.count];
  char *cached = slot < 0 ? nullptr : tensor.cache + slot * tensor.bytes,
       *target = tensor.target + expert * tensor.bytes;
  const char* source = is_hit ? cached : tensor.host + expert * tensor.bytes;
  tensor.bytes % 16 == 0 ? copy<uint4>(source, target, is_hit ? nullptr : cached, tensor.bytes)
                         : copy<uint8_t>(source, target, is_hit ? nullptr : cached, tensor.bytes);
}

}  // namespace

void run_fetches(const Fetch* fetches, int count, const ExpertTensors& tensors, Stream stream) {
  launch(fetch_kernel, {.blocks = kBlocks, .threads = kThreads, .rows = count * tensors.count}, stream,
         fetches, tensors);
}

}  // namespace narrowcast
