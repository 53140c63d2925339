// The widening GEMM from sm_80 on: 16-bit tokens by narrow weights, on cp.async and mma.sync. With few rows
// it is bound by reading the weights, and it starts and ends sooner than the kernel on wgmma.
//
// A block takes a tile of features and tokens of one group through the whole depth, by way of a ring of
// stages that all its threads fill. The narrower the tile, the more slices of warps share out a stage's
// depth, and the longer the pieces in which a row is read. The slices add up their sums in a fixed order at
// the end, so a result is the same from run to run.
#pragma once

#include <algorithm>

#include "common/gate.cuh"
#include "widening_gemm/variants.cuh"
#include "widening_gemm/warp_product.cuh"
#include "widening_gemm/widening_gemm.h"

namespace narrowcast {

// Laid over the ring. The padding spreads a quad's tokens over the banks.
template <typename Stage>
using SliceSums = float[Stage::kSlices][Stage::kTokens][Stage::kFeatures + 4];

template <typename Stage>
__device__ void multiply_tile(const Gemm& gemm, const TokenTile& tile, int first_feature,
                              SliceSums<Stage>& sums) {
  const uint32_t first_stage = shared_address(sums),
                 last_stage = first_stage + (Stage::kStages - 1) * Stage::kBytes;
  StageLoader<Stage> loader(gemm, tile, first_feature);
#pragma unroll 1
  for (uint32_t stage = first_stage; stage < last_stage; stage += Stage::kBytes) loader.load(stage);

  WarpProduct<Stage> product(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0),
                             gemm.scale_layout.log_columns);
  uint32_t full = first_stage, empty = last_stage;
#pragma unroll 1
  for (int column = 0; column < gemm.depth; column += Stage::kDepth) {
    wait_for_copies<Stage::kStages - 2>();
    __syncthreads();
    loader.load(empty);
    product.multiply(gemm, full, column);
    empty = full;
    full = full == last_stage ? first_stage : full + Stage::kBytes;
  }
  wait_for_copies<0>();  // a last scale may have been copied again
  __syncthreads();
  product.for_each_four([&](int token, int feature, float4 four) {
    if (token < tile.count) reinterpret_cast<float4&>(sums[product.slice][token][feature]) = four;
  });
  __syncthreads();
}

template <typename Stage>
__global__ void __launch_bounds__(Stage::kThreads, Stage::kTokens > 32 ? 1 : 3)
    widening_mma_kernel(const __grid_constant__ Gemm gemm) {
  using Widen = Stage::Widen;
  extern __shared__ float4 memory[];
  auto& sums = *reinterpret_cast<SliceSums<Stage>*>(memory);
  // Blocks that read the same weights are neighbours, so all but one find them in L2.
  const int first_feature = blockIdx.y * Stage::kFeatures;
  const TokenTile tile(gemm, blockIdx.x, Stage::kTokens);
  if (tile.count <= 0) return;

  const bool in_group = tile.group != TokenTile::kNoGroup;
  // A thread's outputs all have one feature. Its scale and bias are fetched now, to hide their latency.
  const int column = threadIdx.x % Stage::kFeatures, feature = first_feature + column;
  const bool real = in_group && feature < gemm.features;
  const float scale = real && !Widen::kScaled ? __ldg(gemm.scales_of(tile.group, feature)) : 1;
  const uint32_t bias = real && gemm.bias ? __ldg(gemm.bias_of(tile.group, feature)) : 0;
  if (in_group) multiply_tile<Stage>(gemm, tile, first_feature, sums);

  const typename Widen::Finish finish(scale, unpack_pair(Widen::kDType, bias).x);
#pragma unroll 1
  for (int token = threadIdx.x / Stage::kFeatures; token < tile.count;
       token += Stage::kThreads / Stage::kFeatures) {
    float sum = 0;
#pragma unroll
    for (int slice = 0; slice < Stage::kSlices; ++slice) sum += in_group ? sums[slice][token][column] : 0;
    float value = finish(sum);
    const int gated = gemm.gate.partner > 0;
    if (gated) value = apply_gate(gemm.gate, value, __shfl_xor_sync(kWholeWarp, value, 1));
    if (feature < gemm.features && (feature & gated) == 0) {
      store_value(gemm.output, Widen::kDType,
                  int64_t(tile.first + token) * gemm.outputs() + (feature >> gated), value);
    }
  }
}

template <typename Stage>
void launch_tiles(const Gemm& gemm, Stream stream) {
  // Every group, and the rows past the last, may end in a tile that is not full.
  const int token_tiles = gemm.slots.top_k ? gemm.rows
                          : gemm.group_sizes.data
                              ? std::min(gemm.rows / Stage::kTokens + gemm.groups + 1, gemm.rows)
                              : ceil_div(gemm.rows, Stage::kTokens);
  constexpr int kBytes = std::max<int>(Stage::kStages * Stage::kBytes, sizeof(SliceSums<Stage>));
  static_assert(kBytes <= kMostSharedBytes);
  const auto kernel = widening_mma_kernel<Stage>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  launch(kernel, {token_tiles, Stage::kThreads, kBytes, 1, ceil_div(gemm.features, Stage::kFeatures)}, stream,
         gemm);
}

template <typename Format, typename Tiling>
void launch_format(const Gemm& gemm, const Tiling& tiling, Stream stream) {
  with_widening<Format>(gemm, [&]<typename Widen>(Widen) {
    const auto launch = tiling.tokens == 64   ? launch_tiles<Stage<Widen, 8, 128, 64>>
                        : tiling.tokens == 32 ? launch_tiles<Stage<Widen, 8, 64, 32>>
                        : tiling.tokens == 16 ? launch_tiles<Stage<Widen, 8, 32, 16>>
                        : tiling.warps == 8   ? launch_tiles<Stage<Widen, 8, 32, 8>>
                                              : launch_tiles<Stage<Widen, 4, 32, 8>>;
    launch(gemm, stream);
  });
}

}  // namespace narrowcast
