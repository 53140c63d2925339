// Scales a warp's sums and writes them out, with no barrier, so that other warps multiply meanwhile.
// A lane's sums come in fours: its two features by two tokens, out of every eight.
#pragma once

#include "common/tiles.cuh"
#include "widening_wgmma/stage.cuh"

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

template <typename Widen>
class Writer {
 public:
  // There are no registers to hold a scale and a bias while a tile is multiplied, so they wait in L1.
  __device__ static void prefetch_for(const WideningGemm& gemm, const Tile& tile, int warp) {
    const int feature = feature_of(gemm, tile, warp, 0);
    if (!Widen::kScaled) prefetch_to_l1(gemm.scales + gemm.scale_layout.of_row(tile.group, feature));
    if (gemm.bias) prefetch_to_l1(static_cast<const uint16_t*>(gemm.bias) + feature);
  }

  __device__ Writer(const WideningGemm& gemm, const Tile& tile, int warp)
      : finish_{finish_of(gemm, tile, warp, 0), finish_of(gemm, tile, warp, 1)},
        row_bytes_(2 * gemm.features) {
    const int feature = tile.first_feature + warp * kWarpRows + lane_id() / 4 * 2, token = lane_id() % 4 * 2;
    first_ =
        static_cast<uint16_t*>(gemm.output) + int64_t(tile.first_token + token) * gemm.features + feature;
    tokens_ = feature < gemm.features ? tile.tokens - token : 0;
  }

  __device__ void write(int i, float4 four) const {
    const auto write_token = [&](int token, float first, float second) {
      const uint32_t pair = pack_pair(Widen::kDType, finish_[0](first), finish_[1](second));
      // Left to itself, the compiler spends four times the code on a branch and 64-bit arithmetic.
      asm volatile(
          "{ .reg .pred p; .reg .b64 at; setp.lt.s32 p, %0, %1; mad.wide.u32 at, %0, %2, %3; @p "
          "st.global.b32 [at], %4; }" ::"r"(token),
          "r"(tokens_), "r"(row_bytes_), "l"(first_), "r"(__funnelshift_l(pair, pair, lane_id() & 16)));
    };
    write_token(8 * i, four.x, four.z);
    write_token(8 * i + 1, four.y, four.w);
  }

 private:
  __device__ static int feature_of(const WideningGemm& gemm, const Tile& tile, int warp, int row) {
    return min(tile.first_feature + warp * kWarpRows + feature_in_warp(lane_id() / 4, row),
               gemm.features - 1);
  }

  __device__ static Widen::Finish finish_of(const WideningGemm& gemm, const Tile& tile, int warp, int row) {
    const int feature = feature_of(gemm, tile, warp, row);
    return {Widen::kScaled ? 1 : __ldg(gemm.scales + gemm.scale_layout.of_row(tile.group, feature)),
            gemm.bias ? load_value(gemm.bias, Widen::kDType, feature) : 0};
  }

  const Widen::Finish finish_[2];
  const uint32_t row_bytes_;
  uint16_t* first_;
  int tokens_;
};

}  // namespace narrowcast
