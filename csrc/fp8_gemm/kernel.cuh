// The FP8 grouped GEMM for Hopper: persistent, one block to an SM.
//
// A tile is 64 or 128 features of one group by up to 256 of its tokens. Thin groups are bound by reading the
// weights, and thick ones by the tensor cores.
//
// A warpgroup of producers feeds a ring of stages by TMA to one or two warpgroups of consumers, which are
// either fast or promoting. In a cluster of two, the blocks take neighbouring features of the same tokens,
// and each loads half of those tokens for both.
#pragma once

#include <algorithm>

#include "fp8_gemm/fast_consumer.cuh"
#include "fp8_gemm/producer.cuh"
#include "fp8_gemm/promoting_consumer.cuh"

namespace narrowcast {

constexpr int kThreads = (kMostConsumers + 1) * kWarpgroupSize;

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

  if (warpgroup == kMostConsumers) {
    shrink_registers<72>();
    produce<kPromotes, kGated, kRagged>(p, shared, schedule, warp % kProducers);
  } else {
    grow_registers<216>();
    using Consumer = std::conditional_t<kPromotes, PromotingConsumer<kGated>, FastConsumer<kGated, kRagged>>;
    if (warpgroup < p.tiling.consumers) Consumer(p, shared, warpgroup).run();
  }
  __syncwarp();
  if (p.paired()) sync_cluster();  // a block's barriers must outlive its partner's last arrival
}

// Called first, because it gives a new thread the context that a TensorMap needs.
inline void allow_shared_memory(void (*kernel)(Parameters)) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
}

template <bool kPromotes>
void launch_tiles(void (*kernel)(Parameters), const TensorMap& weights, const TensorMap& tokens,
                  const Gemm& gemm, const Fp8Tiling& tiling, RaggedDepth ragged, Stream stream) {
  const int features = tiling.consumers * wgmma::kRows, cluster_features = tiling.cluster_size * features;
  const int stage_bytes = kPromotes ? kPromotingStageBytes : (features + tiling.tokens) * kStep;
  const Parameters parameters{
      weights,
      tokens,
      {gemm, 2 * int64_t(gemm.outputs()), wgmma::kRows >> (gemm.gate.partner && !kPromotes)},
      gemm,
      {gemm.group_sizes, gemm.groups, gemm.rows, gemm.faults},
      {tiling.tokens, cluster_features, ceil_div(gemm.features, cluster_features)},
      tiling,
      {std::min(kRingBytes / stage_bytes, RingBarriers::kMostStages), stage_bytes},
      features * kStep,
      ceil_div(gemm.depth, kStep),
      ragged};
  launch(kernel, {tiling.blocks, kThreads, sizeof(Shared), tiling.cluster_size}, stream, parameters);
}

template <bool kPromotes>
void fp8_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  const auto kernel =
      gemm.gate.partner ? fp8_gemm_kernel<kPromotes, true> : fp8_gemm_kernel<kPromotes, false>;
  allow_shared_memory(kernel);
  const int64_t depth = gemm.depth;
  const TensorMap tokens(gemm.tokens,
                         {{depth, 1, kStep}, {gemm.rows, depth, kLoadTokens}, {1, gemm.rows * depth}});
  launch_tiles<kPromotes>(kernel, map_codes(gemm, depth, kStep, tiling.consumers * wgmma::kRows, kGateRun),
                          tokens, gemm, tiling, {}, stream);
}

}  // namespace narrowcast
