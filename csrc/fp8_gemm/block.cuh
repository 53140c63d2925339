// What the warps of a block share: the kernel's parameters, and its shared memory. A stage of the ring is 128
// of the depth: the weights' rows, the tokens', and if promoting their scales. Smaller tiles make
// smaller stages, and so a deeper ring.
#pragma once

#include "common/ring.cuh"
#include "common/tiles.cuh"
#include "fp8_gemm/fp8_gemm.h"

namespace narrowcast {

constexpr int kMostConsumers = 2;  // warpgroups
constexpr int kStep = TensorMap::kRowBytes;
constexpr int kConsumerBytes = wgmma::kRows * kStep;
constexpr int kRingBytes = 4 * (kMostConsumers * kConsumerBytes + wgmma::kMaxColumns * kStep);
constexpr int kLoadTokens = 32, kStoreTokens = 64;  // of a TMA box

// Promoting takes a second set of sums, so its tiles are all 128 by 128.
constexpr int kPromotingTokens = kMostConsumers * wgmma::kRows;
constexpr int kPromotingScalesAt = 2 * kMostConsumers * kConsumerBytes,
              kPromotingStageBytes = kPromotingScalesAt + 1024;

struct StageScales {
  float of_tokens[kPromotingTokens];
  float2 of_blocks;  // of the tile's first two features, which differ only with a gate
};

// Otherwise a weight's scale is the same along its row.
__device__ inline bool has_block_scales(const Gemm& gemm) {
  return 1 << gemm.scale_layout.log_columns < gemm.depth;
}

// A store must stop at the end of its group, but the TMA clips only at a tensor's edge. So the output is
// described as overlapping windows of 64 rows, window w ending before row w, and a box is slid over a
// window's edge until as many rows remain inside as are wanted.
struct RaggedOutput : TensorMap {
  RaggedOutput(const Gemm& gemm, int64_t row_bytes, int box_outputs)
      : TensorMap(static_cast<char*>(gemm.output) - kStoreTokens * row_bytes,
                  {{gemm.outputs(), 2, box_outputs},
                   {kStoreTokens, row_bytes, kStoreTokens},
                   {gemm.rows + 1, row_bytes}}) {}

  __device__ void store_rows(const void* source, int first_output, int first_row, int rows) const {
    store(source, {first_output, kStoreTokens - rows, first_row + rows});
  }
};

// See ragged_fp8_gemm.
struct RaggedDepth {
  const int32_t* first_chunks;
  int group_rows;
};

struct Parameters {
  TensorMap weights, tokens;
  RaggedOutput output;
  Gemm gemm;
  GroupSizes sizes;
  TileShape shape;  // of a cluster
  Fp8Tiling tiling;
  RingShape ring;
  int tokens_offset;  // in a stage
  int steps;          // of a tile, unless ragged
  RaggedDepth ragged;

  template <bool kRagged>
  __device__ int steps_of(const Tile& tile) const {
    return kRagged ? __ldg(ragged.first_chunks + tile.group + 1) - __ldg(ragged.first_chunks + tile.group)
                   : steps;
  }

  __device__ bool paired() const { return tiling.cluster_size == 2; }
  __device__ int rank() const { return blockIdx.x & (tiling.cluster_size - 1); }
};

using StoreBuffers = uint8_t[2][kStoreTokens * TensorMap::kRowBytes];

struct Shared {
  uint8_t stages[kRingBytes];
  StoreBuffers store_buffers[kMostConsumers];
  float of_columns[kMostConsumers][wgmma::kMaxColumns];  // the scales and biases that an epilogue shares
  RingBarriers barriers;
  Tile
      tiles[RingBarriers::kMostStages];  // a tile travels with its first stage, so consumers need no schedule

  __device__ Ring ring(const Parameters& p) { return {p.ring, barriers, stages}; }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// With a gate, a stage's rows of weights are 8 gates, their 8 partners, and so on. Each lane then has pairs.
constexpr int kGateRun = 8;

template <bool kGated>
__device__ int feature_of(const Gemm& gemm, const Tile& tile, int row) {
  return min(tile.first_feature + (kGated ? (row & ~15) + row % 8 * 2 + row / 8 % 2 : row),
             gemm.features - 1);
}

}  // namespace narrowcast
