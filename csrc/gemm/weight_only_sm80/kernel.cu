// The weight-only GEMM from sm_80 on, on cp.async and mma.sync: output = 16-bit tokens x quantized weights^T,
// with the weights laid out as in common/codes.cuh.
//
// A block takes one tile of one group through the whole of K, by way of a pipeline that all its threads fill.
// The narrower the tile, the more slices of warps share a stage's K, and the longer the pieces in which a row
// is read. The slices reduce their sums in a fixed order, so a result is the same from run to run.
//
// With a small M it is bound by reading the weights. No block waits for another, so it starts and ends sooner
// than weight_only_sm90.
#include <algorithm>

#include "common/attributes.cuh"
#include "common/gated_activation.cuh"
#include "gemm/weight_only.cuh"
#include "gemm/weight_only_sm80/tiling.h"
#include "gemm/weight_only_sm80/warp_mma.cuh"

namespace narrowcast {

// What a block fetches of its weights while it waits for the tokens. More would hold up their kernel's reads.
constexpr int kEarlyColumns = 512;

// Each slice's sums, which reuse the pipeline's memory. The padding spreads a quad's tokens over the banks.
template <typename Stage>
using SliceSums = float[Stage::kSlices][Stage::kTileM][Stage::kTileN + 4];

template <typename Stage>
__device__ void multiply_tile(const Gemm& gemm, const RowTile& tile, int first_n, SliceSums<Stage>& sums) {
  const uint32_t first_stage = shared_address(sums),
                 last_stage = first_stage + (Stage::kStages - 1) * Stage::kBytes;
  StageLoader<Stage> loader(gemm, tile, first_n);
#pragma unroll 1
  for (uint32_t stage = first_stage; stage < last_stage; stage += Stage::kBytes) loader.load(stage);

  WarpMma<Stage> warp_mma(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0), gemm.scale_layout.log_columns);
  uint32_t full = first_stage, empty = last_stage;
#pragma unroll 1
  for (int column = 0; column < gemm.k; column += Stage::kStageK) {
    wait_for_copies<Stage::kStages - 2>();
    __syncthreads();
    loader.load(empty);
    warp_mma.multiply(gemm, full, column);
    empty = full;
    full = full == last_stage ? first_stage : full + Stage::kBytes;
  }
  wait_for_copies<0>();  // a last scale may have been copied again
  __syncthreads();
  warp_mma.for_each_fragment([&](int token, int n, float4 fragment) {
    if (token < tile.m) reinterpret_cast<float4&>(sums[warp_mma.slice][token][n]) = fragment;
  });
  __syncthreads();
}

// Blocks to an SM. Left alone, FP8's largest tile takes a few registers too many for two.
template <typename Stage, typename Dequant = Stage::Dequant>
constexpr int kMinBlocks = Stage::kTileM <= 32 ? 3 : 1 + (Dequant::Format::kBits == 8 && !Dequant::kScaled);

template <typename Stage>
__global__ void __launch_bounds__(Stage::kThreads, kMinBlocks<Stage>)
    weight_only_mma_kernel(const __grid_constant__ Gemm gemm) {
  using Dequant = Stage::Dequant;
  extern __shared__ float4 memory[];
  auto& sums = *reinterpret_cast<SliceSums<Stage>*>(memory);
  // Blocks that read the same weights are neighbours, so all but one find them in L2.
  const int first_n = blockIdx.y * Stage::kTileN;
  const RowTile tile(gemm, blockIdx.x, Stage::kTileM);
  if (tile.m <= 0) return;

  const bool in_group = tile.group != RowTile::kNoGroup;
  // A thread's outputs all belong to one channel. Its scale and bias are loaded now, to hide their latency.
  const int column = threadIdx.x % Stage::kTileN, n = first_n + column;
  const bool real = in_group && n < gemm.n;
  const float* row_scale = gemm.scales_of(tile.group, n) + Dequant::row_scale_word(gemm.k);
  const float scale = real && Dequant::kHasRowScale ? __ldg(row_scale) : 1;
  const uint32_t bias = real && gemm.bias ? __ldg(gemm.bias_of(tile.group, n)) : 0;
  if (kCanStartEarly<Dequant> && gemm.starts_early) {
    if (real && threadIdx.x < Stage::kTileN) prefetch_row<Dequant>(gemm, tile.group, n, 0, kEarlyColumns);
    wait_for_previous_grid();
  }
  if (in_group) multiply_tile<Stage>(gemm, tile, first_n, sums);

  const typename Dequant::OutputScale scaled(scale, unpack_pair(Dequant::kDType, bias).x);
#pragma unroll 1
  for (int token = threadIdx.x / Stage::kTileN; token < tile.m; token += Stage::kThreads / Stage::kTileN) {
    float sum = 0;
#pragma unroll
    for (int slice = 0; slice < Stage::kSlices; ++slice) sum += in_group ? sums[slice][token][column] : 0;
    float value = scaled(sum);
    const int gated = gemm.activation.up_offset > 0;
    if (gated) value = activate(gemm.activation, value, __shfl_xor_sync(kWholeWarp, value, 1));
    if (n < gemm.n && (n & gated) == 0) {
      store_value(gemm.output, Dequant::kDType,
                  int64_t(tile.first_m + token) * gemm.output_n() + (n >> gated), value);
    }
  }
}

template <typename Stage>
void launch_tiles(const Gemm& gemm, Stream stream) {
  // Every group, and the rows past the last, may end in a tile that is not full.
  const int m_tiles = gemm.slots.top_k        ? gemm.m
                      : gemm.group_sizes.data ? std::min(gemm.m / Stage::kTileM + gemm.groups + 1, gemm.m)
                                              : ceil_div(gemm.m, Stage::kTileM);
  constexpr int kBytes = std::max<int>(Stage::kStages * Stage::kBytes, sizeof(SliceSums<Stage>));
  static_assert(kBytes <= kMaxSharedBytes);
  const auto kernel = weight_only_mma_kernel<Stage>;
  set_attribute_once(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  const int n_tiles = ceil_div(gemm.n, Stage::kTileN);
  const bool starts_early = gemm.starts_early && kCanStartEarly<typename Stage::Dequant>;
  launch(kernel, {m_tiles, Stage::kThreads, kBytes, 1, n_tiles, starts_early}, stream, gemm);
}

template <typename Format, typename Tiling>
void launch_format(std::span<const Gemm> gemms, const Tiling& tiling, Stream stream) {
  const Gemm& gemm = gemms[0];
  with_dequant<Format>(gemm, [&]<typename Dequant>(Dequant) {
    const auto launch = tiling.tile_m == 64   ? launch_tiles<Stage<Dequant, 8, 128, 64>>
                        : tiling.tile_m == 32 ? launch_tiles<Stage<Dequant, 8, 64, 32>>
                        : tiling.tile_m == 16 ? launch_tiles<Stage<Dequant, 8, 32, 16>>
                        : tiling.warps == 8   ? launch_tiles<Stage<Dequant, 8, 32, 8>>
                                              : launch_tiles<Stage<Dequant, 4, 32, 8>>;
    launch(gemm, stream);
  });
}

template void launch_format<NC_FORMAT>(std::span<const Gemm>, const MmaTiling&, Stream);

}  // namespace narrowcast
