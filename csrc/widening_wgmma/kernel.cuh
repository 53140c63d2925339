// The widening GEMM for Hopper: 16-bit tokens by narrow weights, on TMA and wgmma. Persistent, one block to
// an SM.
//
// A tile is up to 256 features of one group by up to 128 of its tokens. The tokens are on wgmma's variable
// side, so thin tiles are bound by reading the weights and thick ones by the tensor cores. A warpgroup of
// producers feeds a ring of stages to up to four warpgroups of consumers.
//
// Keep each kernel under 64 KB of code. Beyond that, instructions were seen to miss every cache when first
// reached, at a microsecond or two a time.
#pragma once

#include <algorithm>

#include "widening_gemm/variants.cuh"
#include "widening_wgmma/consumer.cuh"
#include "widening_wgmma/producer.cuh"

namespace narrowcast {

template <typename Widen, int kMostTokens>
__global__ void __launch_bounds__((kMostConsumers + 1) * kWarpgroupSize, 1)
    widening_wgmma_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  auto& control = *reinterpret_cast<Control*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);

  if (warp < kProducers) {
    if (elect_one()) (warp % 2 ? p.tokens : p.codes).prefetch();
    shrink_registers<64>();
    TileFinder tiles(p.sizes, p.shape);
    const Split split = p.sizes.sizes.data ? split_groups(p.sizes, p.shape, p.tiling.most_parts) : p.split;
    __syncthreads();
    produce<Widen, kMostTokens>(p, control, tiles, split, warp);
  } else {
    if (warp == kProducers) control.barriers.init(kProducers, p.tiling.consumers * kWarpgroupSize);
    prefetch_first_codes<Widen>(p, blockDim.x - 1 - threadIdx.x);
    __syncthreads();
    grow_registers<104>();
    consume<Widen, kMostTokens>(p, control, warp - kProducers);
  }
}

template <typename Format, typename Tiling>
void launch_format(const Gemm& gemm, const Tiling& tiling, Stream stream) {
  const int tile_features = tiling.consumers * wgmma::kRows;
  const TileShape shape{tiling.tokens, tile_features, ceil_div(gemm.features, tile_features)};
  const int tiles = ceil_div(gemm.rows, shape.tokens) * shape.feature_tiles;
  const Split split = Split::of(tiles, tiling.blocks, tiling.most_parts);
  const bool paired = !gemm.group_sizes.data && split.odd_tiles == tiles && split.parts == 2;
  const int64_t depth = gemm.depth;

  with_widening<Format>(gemm, [&]<typename Widen>(Widen) {
    const auto kernel = tiling.tokens <= kThinTokens ? widening_wgmma_kernel<Widen, kThinTokens>
                                                     : widening_wgmma_kernel<Widen, wgmma::kMostTokens>;
    // First, because it gives a new thread the context that a TensorMap needs.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    using Staged = StagedWeights<Widen>;
    const int tokens_offset = tiling.consumers * Staged::kBytes;
    const int stage_bytes = tokens_offset + tiling.tokens * kStep * size_of(gemm.dtype);
    // More than about 100 KB of codes in flight only lets some SMs starve the others.
    const int wanted_stages = tiling.consumers * Staged::kCodeBytes > 16 * 1024 ? 4 : kMostStages;
    const int stages = std::min<int>((kSharedBytes - sizeof(Control)) / stage_bytes, wanted_stages);
    const Parameters parameters{
        map_codes(gemm, depth * Format::kBits / 8, Staged::kRowBytes, wgmma::kRows, 1),
        {gemm.tokens,
         {{depth, 2, kHalfStep}, {gemm.rows, 2 * depth, kBoxTokens}, {1, 2 * depth * gemm.rows}}},
        gemm,
        {gemm.group_sizes, gemm.groups, gemm.rows, gemm.faults},
        shape,
        tiling,
        split,
        paired,
        ceil_div(gemm.depth, kStep),
        {stages, stage_bytes},
        tokens_offset};
    const Grid grid{paired ? 2 * tiles : tiling.blocks, (tiling.consumers + 1) * kWarpgroupSize,
                    int(sizeof(Control)) + stages * stage_bytes, paired ? 2 : 1};
    launch(kernel, grid, stream, parameters);
  });
}

}  // namespace narrowcast
