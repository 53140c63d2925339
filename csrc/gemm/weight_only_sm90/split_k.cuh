// The split-K reduction: adds up a tile whose K was split among neighbouring blocks. Warps with the same
// number hold partial sums of the same outputs. The order of the additions is fixed, so a result is the same
// from run to run.
#pragma once

#include "gemm/split_signal.cuh"
#include "gemm/weight_only_sm90/epilogue.cuh"
#include "gemm/weight_only_sm90/tiling.h"

namespace narrowcast {

__device__ inline float4 fragment_of(const wgmma::RsSums& sums, int i) {
  return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
}

// Calls function(i) for each fragment of `tokens`, rounded up to 16.
template <int kMaxTileM, typename Function>
__device__ void for_each_fragment(int tokens, Function function) {
#pragma unroll
  for (int i = 0; i < kMaxTileM / 8; ++i) {
    if (i % 2 == 0 && 8 * i >= tokens) break;
    function(i);
  }
}

__device__ inline void add_fragment(float* sums, int i, float4 more) {
  sums[4 * i] += more.x, sums[4 * i + 1] += more.y, sums[4 * i + 2] += more.z, sums[4 * i + 3] += more.w;
}

// Reduces within a cluster of two blocks that have one task each. Every other warp writes its sums into the
// peer's pipeline, which is no longer in use. Returns whether this warp now has whole sums.
template <int kMaxTileM>
__device__ bool reduce_in_cluster(wgmma::RsSums& sums, int tokens, int warp, uint8_t* pipeline) {
  float4* fragments =
      reinterpret_cast<float4*>(pipeline) + warp / 2 * round_up(tokens, 16) / 8 * kWarpSize + lane_id();
  const bool keeps = warp % 2 == blockIdx.x % 2;
  sync_cluster();
  if (!keeps) {
    auto* remote = static_cast<float4*>(__cluster_map_shared_rank(fragments, warp % 2));
    for_each_fragment<kMaxTileM>(tokens, [&](int i) { remote[i * kWarpSize] = fragment_of(sums, i); });
  }
  sync_cluster();
  if (keeps) {
    for_each_fragment<kMaxTileM>(tokens, [&](int i) { add_fragment(sums, i, fragments[i * kWarpSize]); });
  }
  return keeps;
}

// Reduces any other split, through global memory. Each warp writes its partial sums to the workspace and
// signals the others, then adds up its share of the fragments.
class SplitKReduction {
 public:
  __device__ SplitKReduction(const WgmmaTiling& tiling, int warp, int split, int splits)
      : warp_(warp),
        split_(split),
        splits_(splits),
        block_fragments_(tiling.consumers * tiling.tile_m / 2 * kWarpSize) {
    auto* signals = static_cast<Signals*>(tiling.workspace);
    const int first_block = blockIdx.x - split;
    inbox_ = &signals[blockIdx.x][warp][min(lane_id(), splits - 1)];
    outbox_ = &signals[first_block + lane_id()][warp][split];
    fragments_ = reinterpret_cast<float4*>(signals + gridDim.x) + first_block * block_fragments_ +
                 warp * tiling.tile_m / 8 * kWarpSize + lane_id();
  }

  // So that the first signal does not wait for DRAM.
  __device__ void prefetch() const { prefetch_to_l2(inbox_); }

  template <int kMaxTileM>
  __device__ void send(const wgmma::RsSums& sums, int tokens) const {
    for_each_fragment<kMaxTileM>(tokens, [&](int i) {
      __stcg(fragments_ + split_ * block_fragments_ + i * kWarpSize, fragment_of(sums, i));
    });
    __syncwarp();
    if (lane_id() < splits_) send_signal(outbox_);
  }

  __device__ void wait() const { wait_for_signals(inbox_); }

  // Reduces and writes this warp's share.
  template <typename Epilogue>
  __device__ void reduce(int tokens, const Epilogue& epilogue) const {
    constexpr int kAtOnce = 4;  // fragments, and splits of each, whose loads are in flight together
    const int fragments = ceil_div(tokens, 8),
              turn = warp_ + split_ - small_quotient(warp_ + split_, splits_) * splits_;
    const int end = small_quotient((turn + 1) * fragments, splits_);
#pragma unroll 1
    for (int first = small_quotient(turn * fragments, splits_); first < end; first += kAtOnce) {
      float sums[4 * kAtOnce] = {};
      const float4* source = fragments_ + first * kWarpSize;
#pragma unroll 1
      for (int split = 0; split < splits_; split += kAtOnce) {
        float4 loaded[kAtOnce][kAtOnce] = {};
#pragma unroll
        for (int m = 0; m < kAtOnce; ++m, source += block_fragments_) {
#pragma unroll
          for (int n = 0; n < kAtOnce; ++n) {
            if (split + m < splits_ && first + n < end) loaded[m][n] = __ldcg(source + n * kWarpSize);
          }
        }
#pragma unroll
        for (int n = 0; n < kAtOnce * kAtOnce; ++n)
          add_fragment(sums, n % kAtOnce, loaded[n / kAtOnce][n % kAtOnce]);
      }
      epilogue.template write<kAtOnce>(first, min(first + kAtOnce, end), sums);
    }
  }

 private:
  using Signals = uint64_t[kMaxConsumers * 4][kMaxSplits];  // of a block: [warp][sender]

  const int warp_, split_, splits_, block_fragments_;
  uint64_t *inbox_, *outbox_;
  float4* fragments_;
};

}  // namespace narrowcast
