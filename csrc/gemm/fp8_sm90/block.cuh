// What the warps of a block share: the kernel's parameters, and its shared memory. A stage of the pipeline
// covers 128 of K: the weights' rows, the tokens', and if promoting their scales. Smaller tiles make smaller
// stages, and so a deeper pipeline.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/fp8_sm90/fp8_gemm.h"
#include "gemm/tile_scheduler.cuh"

namespace narrowcast {

constexpr int kMaxConsumers = 2;  // warpgroups
constexpr int kStep = TensorMap::kRowBytes;
constexpr int kConsumerBytes = wgmma::kRows * kStep;
constexpr int kPipelineBytes = 4 * (kMaxConsumers * kConsumerBytes + wgmma::kMaxColumns * kStep);
constexpr int kLoadBoxM = 32, kStoreBoxM = 64;  // of a TMA box

// Promoting takes a second set of sums, so its tiles are all 128 by 128.
constexpr int kPromotingTileM = kMaxConsumers * wgmma::kRows;
constexpr int kPromotingScalesAt = 2 * kMaxConsumers * kConsumerBytes,
              kPromotingStageBytes = kPromotingScalesAt + 1024;

struct StageScales {
  float tokens[kPromotingTileM];
  float2 blocks;  // of the tile's first two channels, which differ only with a gated activation
};

// Whether a weight's scale changes along K.
__device__ inline bool has_block_scales(const Gemm& gemm) {
  return 1 << gemm.scale_layout.log_columns < gemm.k;
}

// A store must stop at the end of its group, but the TMA clips only at a tensor's edge. So the output is
// described as overlapping windows of 64 rows, window w ending before row w, and a box is slid over a
// window's edge until as many rows remain inside as are wanted.
struct RaggedOutput : TensorMap {
  RaggedOutput(const Gemm& gemm, int64_t row_bytes, int box_outputs)
      : TensorMap(static_cast<char*>(gemm.output) - kStoreBoxM * row_bytes,
                  {{gemm.output_n(), 2, box_outputs},
                   {kStoreBoxM, row_bytes, kStoreBoxM},
                   {gemm.m + 1, row_bytes}}) {}

  __device__ void store_rows(const void* source, int first_output, int first_row, int rows) const {
    store(source, {first_output, kStoreBoxM - rows, first_row + rows});
  }
};

// Each group's own K; see ragged_fp8_gemm.
struct RaggedK {
  const int32_t* first_chunks;
  int group_m;
};

struct Parameters {
  TensorMap weights, tokens;
  RaggedOutput output;
  Gemm gemm;
  GroupSizes sizes;
  TileShape shape;  // of a cluster
  Fp8Tiling tiling;
  PipelineShape pipeline;
  int tokens_offset;  // in a stage
  int steps;          // of a tile, unless ragged
  RaggedK ragged;

  template <bool kRagged>
  __device__ int steps_of(const Tile& tile) const {
    return kRagged ? __ldg(ragged.first_chunks + tile.group + 1) - __ldg(ragged.first_chunks + tile.group)
                   : steps;
  }

  __device__ bool paired() const { return tiling.cluster_size == 2; }
  __device__ int rank() const { return blockIdx.x & (tiling.cluster_size - 1); }
};

using StoreBuffers = uint8_t[2][kStoreBoxM * TensorMap::kRowBytes];

struct Shared {
  uint8_t stages[kPipelineBytes];
  StoreBuffers store_buffers[kMaxConsumers];
  float column_terms[kMaxConsumers][wgmma::kMaxColumns];  // the scales and biases that an epilogue shares
  PipelineBarriers barriers;
  // A tile is passed with its first stage, so consumers need no scheduler.
  Tile tiles[PipelineBarriers::kMaxStages];

  __device__ Pipeline pipeline(const Parameters& p) { return {p.pipeline, barriers, stages}; }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// With a gated activation, a stage's weights are 8 gate rows, their 8 up rows, and so on. Each lane then
// holds both sums of a pair.
constexpr int kGateRun = 8;

template <bool kGated>
__device__ int n_of(const Gemm& gemm, const Tile& tile, int row) {
  return min(tile.first_n + (kGated ? (row & ~15) + row % 8 * 2 + row / 8 % 2 : row), gemm.n - 1);
}

}  // namespace narrowcast
