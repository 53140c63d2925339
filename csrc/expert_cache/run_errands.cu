// Copies the listed experts into their places on the GPU: a hit from the cache, and a miss from pinned host
// memory, into the cache as well. A row of blocks takes one part of one expert. Bound by the host link.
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
    errands_kernel(const Errand* errands, const __grid_constant__ Parts parts) {
  const auto [expert, slot, is_hit] = errands[blockIdx.y / parts.count];
  if (expert < 0) return;
  const Part& part = parts.at[blockIdx.y % parts.count];
  char *cached = slot < 0 ? nullptr : part.cache + slot * part.bytes,
       *target = part.target + expert * part.bytes;
  const char* source = is_hit ? cached : part.host + expert * part.bytes;
  part.bytes % 16 == 0 ? copy<uint4>(source, target, is_hit ? nullptr : cached, part.bytes)
                       : copy<uint8_t>(source, target, is_hit ? nullptr : cached, part.bytes);
}

}  // namespace

void run_errands(const Errand* errands, int count, const Parts& parts, Stream stream) {
  launch(errands_kernel, {.blocks = kBlocks, .threads = kThreads, .rows = count * parts.count}, stream,
         errands, parts);
}

}  // namespace narrowcast
