// The weight-only GEMM for Hopper, on TMA and wgmma: output = 16-bit tokens x quantized weights^T, with the
// weights laid out as in common/codes.cuh.
//
// The kernel is persistent, with one block to an SM. A tile is up to 128 of one group's M by up to 256 of N.
// A warpgroup of producers feeds a pipeline to up to four warpgroups of consumers. Split-K fills the card
// when there are few tiles.
//
// The operands are swapped: the tokens are wgmma's B, whose width is variable, so a tile costs what its
// tokens need. A small M is bound by reading the weights, and a large one by the tensor cores.
//
// Keep each kernel under 64 KB of code. Beyond that, instructions miss every cache when first reached, at a
// microsecond or two a time.
#include <algorithm>

#include "gemm/weight_only.cuh"
#include "gemm/weight_only_sm90/consumer.cuh"
#include "gemm/weight_only_sm90/producer.cuh"

namespace narrowcast {

template <typename Dequant, int kMaxTileM>
__global__ void __launch_bounds__((kMaxConsumers + 1) * kWarpgroupSize, 1)
    weight_only_wgmma_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  auto& control = *reinterpret_cast<Control*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);

  if (warp < kProducers) {
    if (elect_one()) (warp % 2 ? p.tokens : p.codes[0]).prefetch();
    shrink_registers<64>();
    if (kMaxTileM == kSmallTileM && p.tiling.fusion.awaits_sizes) wait_for_previous_grid();
    TileScheduler tiles(p.sizes, p.shape);
    const SplitK split_k =
        p.sizes.sizes.data ? split_groups(p.sizes, p.shape, p.tiling.max_splits) : p.split_k;
    __syncthreads();
    produce<Dequant, kMaxTileM>(p, control, tiles, split_k, warp);
  } else {
    if (warp == kProducers) control.barriers.init(kProducers, p.tiling.consumers * kWarpgroupSize);
    prefetch_first_codes<Dequant>(p, blockDim.x - 1 - threadIdx.x);
    __syncthreads();
    grow_registers<104>();
    consume<Dequant, kMaxTileM>(p, control, warp - kProducers);
  }
}

template <typename Format, typename Tiling>
void launch_format(std::span<const Gemm> gemms, const Tiling& tiling, Stream stream) {
  const Gemm& gemm = gemms[0];
  const int tile_n = tiling.consumers * wgmma::kRows;
  TileShape shape{tiling.tile_m, tile_n};
  for (const Gemm& each : gemms) shape.n_tiles += ceil_div(each.n, tile_n);
  const int tiles = ceil_div(gemm.m, shape.m) * shape.n_tiles;
  const SplitK split_k = SplitK::of(tiles, tiling.blocks, tiling.max_splits);
  const bool paired = !gemm.group_sizes.data && split_k.tail_tiles == tiles && split_k.splits == 2;
  const bool is_small = tiling.tile_m <= kSmallTileM;
  // Experts that leave L2 first spare what the next kernels read. A step of narrower codes is part of a line,
  // whose rest would be fetched again: that costs FP6 and int4 up to 20%.
  const bool is_read_once = is_small && gemm.group_sizes.data && Format::kBits == 8;
  if (tiling.fusion.residual && !is_small) throw std::invalid_argument("only small tiles add a residual");
  const int64_t k = gemm.k;

  with_dequant<Format>(gemm, [&]<typename Dequant>(Dequant) {
    const auto kernel = is_small ? weight_only_wgmma_kernel<Dequant, kSmallTileM>
                                 : weight_only_wgmma_kernel<Dequant, wgmma::kMaxRsColumns>;
    // First, because it gives a new thread the context that a TensorMap needs.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    using Staged = StagedWeights<Dequant>;
    const int tokens_offset = tiling.consumers * Staged::kBytes;
    const int width = is_small ? tiling.tile_m : width_for<Dequant, wgmma::kMaxRsColumns>(tiling.tile_m);
    const int stage_bytes = tokens_offset + width * kStep * size_of(gemm.dtype);
    // More than about 100 KB of codes in flight only lets some SMs starve the others.
    const int wanted_stages = tiling.consumers * Staged::kCodeBytes > 16 * 1024 ? 4 : kMaxStages;
    const int stages = std::min<int>((kSharedBytes - sizeof(Control)) / stage_bytes, wanted_stages);
    Parameters parameters{{},
                          {gemm.tokens, {{k, 2, kHalfStep}, {gemm.m, 2 * k, kBoxM}, {1, 2 * k * gemm.m}}},
                          {},
                          {gemm.group_sizes, gemm.groups, gemm.m, gemm.errors},
                          shape,
                          tiling,
                          split_k,
                          paired,
                          ceil_div(gemm.k, kStep),
                          {stages, stage_bytes},
                          tokens_offset,
                          is_read_once ? Eviction::kFirst : Eviction::kNormal};
    for (size_t i = 0; i < gemms.size(); ++i) {
      parameters.codes[i] = map_codes(gemms[i], k * Format::kBits / 8, Staged::kRowBytes, wgmma::kRows, 1);
      parameters.gemms[i] = gemms[i];
    }
    const Grid grid{.blocks = paired ? 2 * tiles : tiling.blocks,
                    .threads = (tiling.consumers + 1) * kWarpgroupSize,
                    .shared_bytes = int(sizeof(Control)) + stages * stage_bytes,
                    .cluster_size = paired ? 2 : 1,
                    .starts_early = gemm.starts_early && is_small};
    launch(kernel, grid, stream, parameters);
  });
}

template void launch_format<NC_FORMAT>(std::span<const Gemm>, const WgmmaTiling&, Stream);

}  // namespace narrowcast
