// Adds up a tile whose depth was split among neighbouring blocks. Warps with the same number hold parts of
// the same sums. The order of the additions is fixed, so a result is the same from run to run.
#pragma once

#include "widening_wgmma/widening_wgmma.h"
#include "widening_wgmma/writer.cuh"

namespace narrowcast {

__device__ inline float4 four_of(const wgmma::TokenSums& sums, int i) {
  return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
}

// Calls function(i) for the fours of `tokens`, rounded up to 16.
template <int kMostTokens, typename Function>
__device__ void for_each_four(int tokens, Function function) {
#pragma unroll
  for (int i = 0; i < kMostTokens / 8; ++i) {
    if (i % 2 == 0 && 8 * i >= tokens) break;
    function(i);
  }
}

__device__ inline void add_four(float* sums, int i, float4 more) {
  sums[4 * i] += more.x, sums[4 * i + 1] += more.y, sums[4 * i + 2] += more.z, sums[4 * i + 3] += more.w;
}

// For a cluster of two blocks that have one task each. Every other warp hands its sums over, into the
// partner's spent ring. Returns whether this warp now has whole sums.
template <int kMostTokens>
__device__ bool add_partner(wgmma::TokenSums& sums, int tokens, int warp, uint8_t* ring) {
  float4* fours =
      reinterpret_cast<float4*>(ring) + warp / 2 * round_up(tokens, 16) / 8 * kWarpSize + lane_id();
  const bool keeps = warp % 2 == blockIdx.x % 2;
  sync_cluster();
  if (!keeps) {
    auto* twin = static_cast<float4*>(__cluster_map_shared_rank(fours, warp % 2));
    for_each_four<kMostTokens>(tokens, [&](int i) { twin[i * kWarpSize] = four_of(sums, i); });
  }
  sync_cluster();
  if (keeps) {
    for_each_four<kMostTokens>(tokens, [&](int i) { add_four(sums, i, fours[i * kWarpSize]); });
  }
  return keeps;
}

// For any other split. Each warp leaves its part in the workspace and tells the others, then adds up its
// share of the fours.
//
// The workspace need not be cleared: a signal is 64 particular bits, which their only reader wipes.
class Exchange {
 public:
  __device__ Exchange(const WgmmaTiling& tiling, int warp, int part, int parts)
      : warp_(warp),
        part_(part),
        parts_(parts),
        block_fours_(tiling.consumers * tiling.tokens / 2 * kWarpSize) {
    auto* signals = static_cast<Signals*>(tiling.workspace);
    const int first_block = blockIdx.x - part;
    inbox_ = &signals[blockIdx.x][warp][min(lane_id(), parts - 1)];
    outbox_ = &signals[first_block + lane_id()][warp][part];
    fours_ = reinterpret_cast<float4*>(signals + gridDim.x) + first_block * block_fours_ +
             warp * tiling.tokens / 8 * kWarpSize + lane_id();
  }

  // So that the first signal does not wait for DRAM.
  __device__ void prefetch() const { prefetch_to_l2(inbox_); }

  template <int kMostTokens>
  __device__ void send(const wgmma::TokenSums& sums, int tokens) const {
    for_each_four<kMostTokens>(
        tokens, [&](int i) { __stcg(fours_ + part_ * block_fours_ + i * kWarpSize, four_of(sums, i)); });
    __syncwarp();
    if (lane_id() < parts_)
      asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(outbox_), "n"(kSent) : "memory");
  }

  __device__ void wait() const {
    uint64_t signal;
    do {
      asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(signal) : "l"(inbox_) : "memory");
    } while (__any_sync(kWholeWarp, signal != kSent));
    *inbox_ = 0;
    __syncwarp();
  }

  // Writes this warp's share.
  template <typename Writer>
  __device__ void add_up(int tokens, const Writer& writer) const {
    constexpr int kAtOnce = 4;  // fours, and parts of each, whose loads are in flight together
    const int fours = ceil_div(tokens, 8),
              turn = warp_ + part_ - small_quotient(warp_ + part_, parts_) * parts_;
    const int end = small_quotient((turn + 1) * fours, parts_);
#pragma unroll 1
    for (int first = small_quotient(turn * fours, parts_); first < end; first += kAtOnce) {
      float sums[4 * kAtOnce] = {};
      const float4* source = fours_ + first * kWarpSize;
#pragma unroll 1
      for (int part = 0; part < parts_; part += kAtOnce) {
        float4 loaded[kAtOnce][kAtOnce] = {};
#pragma unroll
        for (int m = 0; m < kAtOnce; ++m, source += block_fours_) {
#pragma unroll
          for (int n = 0; n < kAtOnce; ++n) {
            if (part + m < parts_ && first + n < end) loaded[m][n] = __ldcg(source + n * kWarpSize);
          }
        }
#pragma unroll
        for (int n = 0; n < kAtOnce * kAtOnce; ++n)
          add_four(sums, n % kAtOnce, loaded[n / kAtOnce][n % kAtOnce]);
      }
      writer.template write<kAtOnce>(first, min(first + kAtOnce, end), sums);
    }
  }

 private:
  using Signals = uint64_t[kMostConsumers * 4][kMostParts];  // of a block: [warp][sender]
  static constexpr uint64_t kSent = 0xffb1'7c5a'ff93'e6d2;   // two NaNs that no arithmetic gives

  const int warp_, part_, parts_, block_fours_;
  uint64_t *inbox_, *outbox_;
  float4* fours_;
};

}  // namespace narrowcast
