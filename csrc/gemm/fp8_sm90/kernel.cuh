// The grouped GEMM on Hopper's FP8 tensor cores, by TMA and wgmma: output = tokens x weights^T, both K-major.
// The tokens are E4M3, and the weights E4M3 or narrower.
//
// The kernel is persistent, with one block to an SM. A tile is up to 256 of one group's M by 64 to 256 of N.
// A warpgroup of producers feeds a pipeline to up to three warpgroups of consumers, which are either fast or
// promoting. In a cluster of two, the blocks take neighbouring N tiles of the same tokens, and each
// multicasts half of those tokens to both.
//
// Small groups are bound by reading the weights, and large ones by the tensor cores.
#pragma once

#include <algorithm>

#include "gemm/fp8_sm90/consumer.cuh"
#include "gemm/fp8_sm90/producer.cuh"

namespace narrowcast {

template <typename Consumer, typename Weights>
constexpr int kThreads = (Consumer::kWarpgroups + 1 + Weights::kWarpgroups) * kWarpgroupSize;

template <typename Consumer, typename Weights>
__global__ void __launch_bounds__(kThreads<Consumer, Weights>, 1)
    fp8_gemm_kernel(const __grid_constant__ Parameters p, const __grid_constant__ Weights weights) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  auto& shared = *reinterpret_cast<Shared<Consumer::kWarpgroups>*>(memory);
  static_assert(sizeof(shared) <= kSharedBytes, "the pipeline leaves too little for the other members");
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int warpgroup = warp / 4;

  Schedule schedule(p);  // here, so that the sizes load during the set-up
  if (warp == 1 && elect_one()) {
    p.weights.prefetch();
    p.tokens.prefetch();
    p.output.prefetch();
  }
  if (warp == 2) shared.barriers.init(kProducers, Release::arrivals(p, Consumer::kStagesScales));
  __syncwarp();
  __syncthreads();
  if (p.paired()) __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();  // `init` has fenced
  // The producers first find their tile, for which they read nothing but the groups' sizes.
  if (p.gemm.starts_early && warpgroup != Consumer::kWarpgroups) wait_for_previous_grid();

  if (warpgroup == Consumer::kWarpgroups) {
    shrink_registers<Consumer::kProducerRegisters>();
    produce<Consumer>(p, shared, schedule, weights, warp % kProducers);
  } else if (Weights::kWarpgroups && warpgroup > Consumer::kWarpgroups) {
    if constexpr (Weights::kWarpgroups) shrink_registers<Weights::kRegisters>(), weights.convert_rest();
  } else {
    grow_registers<Consumer::kRegisters>();
    if (warpgroup < p.tiling.consumers) Consumer(p, shared, warpgroup).run();
  }
  __syncwarp();
  if (p.paired()) sync_cluster();  // a block's barriers must outlive its peer's last arrival
}

// Called first, because it gives a new thread the context that a TensorMap needs.
template <typename Consumer, typename Weights = StoredWeights>
void allow_shared_memory() {
  check(cudaFuncSetAttribute(fp8_gemm_kernel<Consumer, Weights>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kSharedBytes));
}

// Only a dense GEMM is given a workspace: the host does not know how many tiles groups make.
inline Tail tail_of(const Gemm& gemm, const Fp8Tiling& tiling, int n_tiles, void* workspace) {
  const int clusters = tiling.blocks / tiling.cluster_size;
  const int tiles = int64_t(ceil_div(gemm.m, tiling.tile_m)) * n_tiles % clusters;
  if (!workspace || tiles == 0) return {};
  const int splits = std::min({clusters / tiles, ceil_div(gemm.k, kStep), tiling.max_splits, kMaxKSplits});
  return splits > 1 ? Tail{tiles, splits, workspace} : Tail{};
}

template <typename Consumer, typename Weights = StoredWeights>
void launch_tiles(const TensorMap& codes, const TensorMap& tokens, const Gemm& gemm, const Fp8Tiling& tiling,
                  const Options<Weights>& options, Stream stream) {
  const int tile_n = Consumer::tile_n(tiling), cluster_n = tiling.cluster_size * tile_n;
  const int n_tiles = ceil_div(gemm.n, cluster_n);
  const int scales_offset = tile_n * kStep * Consumer::kWeightBits / 8;
  const int chunks =
      Consumer::kStagesScales + bool(gemm.scale_layout.zeros_at);  // of scales, and of zero points
  const int tokens_offset = scales_offset + chunks * tile_n * kScaleChunkBytes;
  const int stage_bytes = tokens_offset + tiling.tile_m * kStep;
  const int stages = Shared<Consumer::kWarpgroups>::kPipelineBytes / stage_bytes;
  const OutputColumns columns = options.columns.stride ? options.columns : OutputColumns{0, gemm.output_n()};
  const Parameters parameters{codes,
                              tokens,
                              {gemm, columns, Consumer::store_box_n(gemm)},
                              gemm,
                              {gemm.group_sizes, gemm.groups, gemm.m, gemm.errors},
                              {tiling.tile_m, cluster_n, n_tiles},
                              tiling,
                              {std::min(stages, PipelineBarriers::kMaxStages), stage_bytes},
                              tile_n,
                              scales_offset,
                              tokens_offset,
                              ceil_div(gemm.k, kStep),
                              options.ragged,
                              tail_of(gemm, tiling, n_tiles, options.workspace),
                              columns.first == 0 ? columns.stride : 0};
  const Grid grid{tiling.blocks,    kThreads<Consumer, Weights>, kSharedBytes, tiling.cluster_size, 1,
                  gemm.starts_early};
  launch(fp8_gemm_kernel<Consumer, Weights>, grid, stream, parameters, options.weights);
}

template <typename Consumer, typename Weights = StoredWeights>
void launch_gemm(Gemm gemm, const Fp8Tiling& tiling, const Options<Weights>& options, Stream stream) {
  allow_shared_memory<Consumer, Weights>();
  gemm.starts_early |= !gemm.group_sizes.data;
  constexpr int kBits = Consumer::kWeightBits;
  const int64_t k = gemm.k, token_bytes = kBits < 8 ? round_up(k, kStep) : k;
  launch_tiles<Consumer>(
      map_codes(gemm, k * kBits / 8, kStep * kBits / 8, Consumer::tile_n(tiling), kGateRun),
      {gemm.tokens, {{token_bytes, 1, kStep}, {gemm.m, token_bytes, kLoadBoxM}, {1, gemm.m * token_bytes}}},
      gemm, tiling, options, stream);
}

}  // namespace narrowcast
