// A warp's way from its sums to the output: directly, or by way of the other blocks that share its tile.
// A lane's sums come in fours: its two features by two tokens, out of every eight.
#pragma once

#include "common/tiles.cuh"
#include "widening_wgmma/stage.cuh"
#include "widening_wgmma/widening_wgmma.h"

namespace narrowcast {

constexpr int kMostConsumers = 4, kMostParts = 16;
#ifndef NC_VARIANT
#define NC_VARIANT 0
#endif
constexpr int kFours = NC_VARIANT ? 8 : wgmma::kMostTokens / 8;

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

__device__ inline float4 four_of(const wgmma::TokenSums& sums, int i) {
  return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
}

template <typename Widen>
class Writer {
 public:
  // There are no registers to hold a scale and a bias while a tile is multiplied, so they wait in L1.
  __device__ static void prefetch_for(const WideningGemm& gemm, const Tile& tile, int warp) {
    const int feature = feature_of(gemm, tile, warp, 0);
    if (!Widen::kScaled) prefetch(gemm.scales + gemm.scale_layout.of_row(tile.group, feature));
    if (gemm.bias) prefetch(static_cast<const uint16_t*>(gemm.bias) + feature);
  }

  __device__ Writer(const WideningGemm& gemm, const Tile& tile, int warp)
      : finish_{finish_of(gemm, tile, warp, 0), finish_of(gemm, tile, warp, 1)}, stride_(gemm.features) {
    const int feature = tile.first_feature + warp * kWarpRows + lane_id() / 4 * 2, token = lane_id() % 4 * 2;
    first_ = static_cast<uint16_t*>(gemm.output) + int64_t(tile.first_token + token) * stride_ + feature;
    tokens_ = feature < gemm.features ? tile.tokens - token : 0;
  }

  __device__ void write(int i, float4 four) const {
    const auto write_token = [&](int token, float first, float second) {
      const uint32_t pair = pack_pair(Widen::kDType, finish_[0](first), finish_[1](second));
      if (token < tokens_) {
        *reinterpret_cast<uint32_t*>(first_ + int64_t(token) * stride_) = __funnelshift_l(pair, pair, lane_id() & 16);
      }
    };
    write_token(8 * i, four.x, four.z);
    write_token(8 * i + 1, four.y, four.w);
  }

 private:
  __device__ static int feature_of(const WideningGemm& gemm, const Tile& tile, int warp, int row) {
    return min(tile.first_feature + warp * kWarpRows + feature_in_warp(lane_id() / 4, row), gemm.features - 1);
  }

  __device__ static Widen::Finish finish_of(const WideningGemm& gemm, const Tile& tile, int warp, int row) {
    const int feature = feature_of(gemm, tile, warp, row);
    return {Widen::kScaled ? 1 : __ldg(gemm.scales + gemm.scale_layout.of_row(tile.group, feature)),
            gemm.bias ? load_value(gemm.bias, Widen::kDType, feature) : 0};
  }

  const Widen::Finish finish_[2];
  const int stride_;
  uint16_t* first_;
  int tokens_;
};

// The warps with one number in neighbouring blocks hold parts of the same sums. Each leaves its part in the
// workspace and tells the others, then adds up its share of the fours, always in the order of the parts.
//
// The workspace need not be cleared: a signal is 64 particular bits, which their only reader wipes.
class Exchange {
 public:
  __device__ Exchange(const WgmmaTiling& tiling, int warp, int part, int parts)
      : warp_(warp), part_(part), parts_(parts), block_fours_(tiling.consumers * tiling.tokens / 2 * kWarpSize) {
    auto* signals = static_cast<Signals*>(tiling.workspace);
    const int first_block = blockIdx.x - part;
    inbox_ = &signals[blockIdx.x][warp][min(lane_id(), parts - 1)];
    outbox_ = &signals[first_block + lane_id()][warp][part];
    fours_ = reinterpret_cast<float4*>(signals + gridDim.x) + first_block * block_fours_ +
             warp * tiling.tokens / 8 * kWarpSize + lane_id();
  }

  // So that the first signal does not wait for DRAM.
  __device__ void prefetch() const { asm volatile("prefetch.global.L2 [%0];" ::"l"(inbox_)); }

  __device__ void send(const wgmma::TokenSums& sums, int tokens) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (8 * i >= tokens) break;
      __stcg(fours_ + part_ * block_fours_ + i * kWarpSize, four_of(sums, i));
    }
    __syncwarp();
    if (lane_id() < parts_) asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(outbox_), "n"(kSent) : "memory");
  }

  __device__ void wait() const {
    uint64_t signal;
    do {
      asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(signal) : "l"(inbox_) : "memory");
    } while (__any_sync(kWholeWarp, signal != kSent));
    *inbox_ = 0;
    __syncwarp();
  }

  // Calls write(i, four) for this warp's share.
  template <typename Write>
  __device__ void add_up(int tokens, Write write) const {
    if (parts_ <= 2) return add_up<2>(tokens, write);
    parts_ <= 4 ? add_up<4>(tokens, write) : parts_ <= 8 ? add_up<8>(tokens, write) : add_up<kMostParts>(tokens, write);
  }

 private:
  using Signals = uint64_t[kMostConsumers * 4][kMostParts];  // of a block: [warp][sender]
  static constexpr uint64_t kSent = 0xffb1'7c5a'ff93'e6d2;   // two NaNs that no arithmetic gives

  // Keeps 16 loads in flight, whatever the number of parts.
  template <int kParts, typename Write>
  __device__ void add_up(int tokens, Write write) const {
    constexpr int kAtOnce = kMostParts / kParts;
#pragma unroll 1
    for (int first = (part_ + warp_) % parts_; 8 * first < tokens; first += kAtOnce * parts_) {
      float4 parts[kAtOnce][kParts] = {};
#pragma unroll
      for (int n = 0; n < kAtOnce * kParts; ++n) {
        const int i = first + n / kParts * parts_, part = n % kParts;
        if (8 * i < tokens && part < parts_) parts[n / kParts][part] = __ldcg(fours_ + part * block_fours_ + i * kWarpSize);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        float4 sum = parts[n][0];
#pragma unroll
        for (int part = 1; part < kParts; ++part) {
          const float4& more = parts[n][part];
          sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
        }
        write(first + n * parts_, sum);
      }
    }
  }

  const int warp_, part_, parts_, block_fours_;
  uint64_t *inbox_, *outbox_;
  float4* fours_;
};

}  // namespace narrowcast
