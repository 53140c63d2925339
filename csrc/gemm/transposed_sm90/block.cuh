// What the warps of a block share. A stage covers 64 of N, over which this GEMM sums.
#pragma once

#include "common/codes.cuh"
#include "common/pipeline.cuh"
#include "gemm/scale_chunk.cuh"
#include "gemm/tile_scheduler.cuh"

namespace narrowcast {

constexpr int kConsumers = 2, kProducers = 4;  // warpgroups, and warps
constexpr int kStepN = TensorMap::kRowBytes / 2, kConsumerK = 4 * kRun;
constexpr int kTileM = 128, kBoxM = 32, kStages = 6;

struct Parameters {
  TensorMap codes, tokens;
  Gemm gemm;
  GroupSizes sizes;
  TileShape shape;  // its `n` is along K, and so is a Tile's `first_n`
  PipelineShape pipeline;
  int steps;
};

template <typename Format>
struct Stage {
  static constexpr int kRowBytes = kConsumerK * Format::kBits / 8;

  uint8_t tokens[kTileM * TensorMap::kRowBytes];
  uint8_t codes[kConsumers][kStepN * kRowBytes];
  float scales[kConsumers][kStepN][kScaleChunkWords];
};

// Eight tokens of a warp's outputs on their way out, padded against bank conflicts.
using StoreBuffer = uint16_t[8][kRun + 8];

template <typename Format>
struct Shared {
  Stage<Format> stages[kStages];
  alignas(16) StoreBuffer store_buffers[kConsumers * 4];
  PipelineBarriers barriers;
  // Last, since a launch without zero points of their own leaves this memory to L1.
  alignas(16) uint32_t zeros[kHasZeroPoint<Format> ? kStages : 1][kConsumers][kStepN][kScaleChunkWords];

  __device__ Pipeline pipeline(const Parameters& p) { return {p.pipeline, barriers, stages[0].tokens}; }
};

// Every warp follows the schedule by itself. Returns the number of rows that are in groups.
template <typename Function>
__device__ __forceinline__ int for_each_tile(const Parameters& p, Function function) {
  TileScheduler scheduler(p.sizes, p.shape);
#pragma unroll 1
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Tile tile = scheduler.at<kBoxM>(index);
    if (tile.m == 0) return scheduler.rows_in_groups();
    function(tile);
  }
}

}  // namespace narrowcast
