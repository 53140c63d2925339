// What the warps of a block share: the kernel's parameters, and its shared memory. A stage of the pipeline
// covers 128 of K: the weights' rows, any scales that change along K, and the tokens' rows. Smaller tiles
// make smaller stages, and so a deeper pipeline.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/fp8_sm90/fp8_gemm.h"
#include "gemm/tile_scheduler.cuh"

namespace narrowcast {

constexpr int kStep = TensorMap::kRowBytes;
constexpr int kLoadBoxM = 32, kStoreBoxM = 64;  // of a TMA box

// Where in a wider matrix a GEMM's output goes. By default it is the whole matrix.
struct OutputColumns {
  int first, stride;
};

// A store must stop at the end of its group, but the TMA clips only at a tensor's edge. So the output is
// described as overlapping windows of 64 rows, window w ending before row w, and a box is slid over a
// window's edge until as many rows remain inside as are wanted.
struct RaggedOutput : TensorMap {
  RaggedOutput(const Gemm& gemm, OutputColumns columns, int box_outputs)
      : TensorMap(static_cast<uint16_t*>(gemm.output) + columns.first - int64_t(kStoreBoxM) * columns.stride,
                  {{gemm.output_n(), 2, box_outputs},
                   {kStoreBoxM, 2 * int64_t(columns.stride), kStoreBoxM},
                   {gemm.m + 1, 2 * int64_t(columns.stride)}}) {}

  __device__ void store_rows(const void* source, int first_output, int first_row, int rows) const {
    store(source, {first_output, kStoreBoxM - rows, first_row + rows});
  }
};

// Each group's own K; see ragged_gemm.
struct RaggedK {
  const int32_t* first_chunks;
  int group_m;
};

// The tiles that would leave a dense GEMM's last wave partly empty. They come first, and each is split along
// K among neighbouring clusters.
struct Tail {
  int tiles, splits;
  void* workspace;
};

// Who shares a tile's K: nobody, the blocks of a Tail, or a block's two consumers.
enum class KSplit { kNone, kBlocks, kConsumers };

struct Steps {
  int first, end;
};

// Weights that are in memory when the kernel starts. The other kind is the Chunk of mixed_input/convert.cu.
struct StoredWeights {
  static constexpr int kWarpgroups = 0;  // that write them
  __device__ void wait_for(const Tile&, int) const {}
};

// What only some of the GEMMs take.
template <typename Weights>
struct Options {
  OutputColumns columns;
  RaggedK ragged;
  void* workspace;  // for a Tail
  Weights weights;
};

struct Parameters {
  TensorMap weights, tokens;
  RaggedOutput output;
  Gemm gemm;
  GroupSizes sizes;
  TileShape shape;  // of a cluster
  Fp8Tiling tiling;
  PipelineShape pipeline;
  int tile_n;
  int scales_offset, tokens_offset;  // in a stage
  int steps;                         // of a tile, unless ragged
  RaggedK ragged;
  Tail tail;
  int zeroed_width;  // of the rows in no group, which the GEMM of the first columns zeroes for all

  template <bool kRagged>
  __device__ Steps steps_of(const Tile& tile, bool in_tail) const {
    if (in_tail) return {split() * steps / tail.splits, (split() + 1) * steps / tail.splits};
    const int32_t* const chunks = ragged.first_chunks + tile.group;
    return {0, kRagged ? __ldg(chunks + 1) - __ldg(chunks) : steps};
  }

  __device__ bool paired() const { return tiling.cluster_size == 2; }
  __device__ int rank() const { return blockIdx.x & (tiling.cluster_size - 1); }
  __device__ int cluster() const { return blockIdx.x >> (tiling.cluster_size - 1); }
  __device__ int clusters() const { return gridDim.x >> (tiling.cluster_size - 1); }

  // Whether this block's first tile is of the tail. If so, which tile, and which split of it.
  __device__ bool starts_in_tail() const { return cluster() < tail.tiles * tail.splits; }
  __device__ int tail_tile() const { return cluster() / tail.splits; }
  __device__ int split() const { return cluster() % tail.splits; }
};

using StoreBuffers = uint8_t[2][kStoreBoxM * TensorMap::kRowBytes];

template <int kConsumers>
struct Shared {
  // All that the other members leave, in whole periods of the swizzle.
  static constexpr int kPipelineBytes = kSharedBytes - kConsumers * (sizeof(StoreBuffers) + 1024) - 1024;

  uint8_t stages[kPipelineBytes];
  StoreBuffers store_buffers[kConsumers];
  float column_terms[kConsumers][wgmma::kMaxColumns];  // the scales and biases that an epilogue shares
  PipelineBarriers barriers;
  // A tile is passed with its first stage, so consumers need no scheduler.
  Tile tiles[PipelineBarriers::kMaxStages];

  __device__ Pipeline pipeline(const Parameters& p) { return {p.pipeline, barriers, stages}; }
};

// With a gated activation, a stage's weights are 8 gate rows, their 8 up rows, and so on. Each lane then
// holds both sums of a pair.
constexpr int kGateRun = 8;

// Which of a tile's channels a stage holds in `row`.
__device__ inline int channel_in(const Gemm& gemm, int row) {
  return gemm.gated() ? (row & ~15) + row % 8 * 2 + row / 8 % 2 : row;
}

__device__ inline int n_of(const Gemm& gemm, const Tile& tile, int row) {
  return min(tile.first_n + channel_in(gemm, row), gemm.n - 1);
}

}  // namespace narrowcast
