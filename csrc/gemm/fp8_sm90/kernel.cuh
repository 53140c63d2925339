// The FP8 grouped GEMM for Hopper, on TMA and wgmma: output = tokens x weights^T, both E4M3 and K-major.
//
// The kernel is persistent, with one block to an SM. A tile is up to 256 of one group's M by 64 or 128 of N.
// A warpgroup of producers feeds a pipeline by TMA to one or two warpgroups of consumers, which are either
// fast or promoting. In a cluster of two, the blocks take neighbouring N tiles of the same tokens, and each
// multicasts half of those tokens to both.
//
// Small groups are bound by reading the weights, and large ones by the tensor cores.
#pragma once

#include <algorithm>

#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/producer.cuh"
#include "gemm/fp8_sm90/promoting_consumer.cuh"

namespace narrowcast {

constexpr int kThreads = (kMaxConsumers + 1) * kWarpgroupSize;

template <bool kPromotes, bool kGated, bool kRagged = false>
__global__ void __launch_bounds__(kThreads, 1) fp8_gemm_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int warpgroup = warp / 4;

  Schedule schedule(p);  // here, so that the sizes load during the set-up
  if (warp == 1 && elect_one()) {
    p.weights.prefetch();
    p.tokens.prefetch();
    p.output.prefetch();
  }
  if (warp == 2) shared.barriers.init(kProducers, Release<kPromotes>::arrivals(p));
  __syncwarp();
  p.paired() ? sync_cluster() : __syncthreads();

  if (warpgroup == kMaxConsumers) {
    shrink_registers<72>();
    produce<kPromotes, kGated, kRagged>(p, shared, schedule, warp % kProducers);
  } else {
    grow_registers<216>();
    using Consumer = std::conditional_t<kPromotes, PromotingConsumer<kGated>, FastConsumer<kGated, kRagged>>;
    if (warpgroup < p.tiling.consumers) Consumer(p, shared, warpgroup).run();
  }
  __syncwarp();
  if (p.paired()) sync_cluster();  // a block's barriers must outlive its peer's last arrival
}

// Called first, because it gives a new thread the context that a TensorMap needs.
inline void allow_shared_memory(void (*kernel)(Parameters)) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
}

template <bool kPromotes>
void launch_tiles(void (*kernel)(Parameters), const TensorMap& weights, const TensorMap& tokens,
                  const Gemm& gemm, const Fp8Tiling& tiling, RaggedK ragged, Stream stream) {
  const int tile_n = tiling.consumers * wgmma::kRows, cluster_n = tiling.cluster_size * tile_n;
  const int stage_bytes = kPromotes ? kPromotingStageBytes : (tile_n + tiling.tile_m) * kStep;
  const Parameters parameters{
      weights,
      tokens,
      {gemm, 2 * int64_t(gemm.output_n()), wgmma::kRows >> (gemm.gated() && !kPromotes)},
      gemm,
      {gemm.group_sizes, gemm.groups, gemm.m, gemm.errors},
      {tiling.tile_m, cluster_n, ceil_div(gemm.n, cluster_n)},
      tiling,
      {std::min(kPipelineBytes / stage_bytes, PipelineBarriers::kMaxStages), stage_bytes},
      tile_n * kStep,
      ceil_div(gemm.k, kStep),
      ragged};
  launch(kernel, {tiling.blocks, kThreads, sizeof(Shared), tiling.cluster_size}, stream, parameters);
}

template <bool kPromotes>
void fp8_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  const auto kernel = gemm.gated() ? fp8_gemm_kernel<kPromotes, true> : fp8_gemm_kernel<kPromotes, false>;
  allow_shared_memory(kernel);
  const int64_t k = gemm.k;
  const TensorMap tokens(gemm.tokens, {{k, 1, kStep}, {gemm.m, k, kLoadBoxM}, {1, gemm.m * k}});
  launch_tiles<kPromotes>(kernel, map_codes(gemm, k, kStep, tiling.consumers * wgmma::kRows, kGateRun),
                          tokens, gemm, tiling, {}, stream);
}

}  // namespace narrowcast
