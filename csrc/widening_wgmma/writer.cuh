// Scales a warp's sums and writes them out, with no barrier, so that other warps multiply meanwhile.
// A lane's sums come in fours: its two features by two tokens, out of every eight.
#pragma once

#include "common/gate.cuh"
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

constexpr int kAtOnce = 4;  // fours

template <typename Widen>
class Writer {
 public:
  // There are no registers to hold a scale and a bias while a tile is multiplied, so they wait in L1.
  __device__ static void prefetch_for(const Gemm& gemm, const Tile& tile, int warp) {
    const int feature = feature_of(gemm, tile, warp, lane_id() % 2);
    if (!Widen::kScaled) prefetch_to_l1(gemm.scales_of(tile.group, feature));
    if (gemm.bias) prefetch_to_l1(gemm.bias_of(tile.group, feature));
  }

  __device__ Writer(const Gemm& gemm, const Tile& tile, int warp)
      : gate_(gemm.gate),
        finish_{finish_of(gemm, tile, warp, 0), finish_of(gemm, tile, warp, 1)},
        row_bytes_(2 * gemm.outputs()) {
    const int feature = tile.first_feature + warp * kWarpRows + lane_id() / 4 * 2;
    first_ = static_cast<char*>(gemm.output) + int64_t(tile.first_token) * row_bytes_ +
             (gate_.partner ? feature : 2 * feature);
    tokens_ = feature < gemm.features ? tile.tokens : 0;
  }

  // Writes the fours from `first` on, but none from `end` on.
  __device__ void write(int first, int end, const float4 (&fours)[kAtOnce]) const {
    const int first_token = 8 * first + lane_id() % 4 * 2, tokens = min(tokens_, 8 * end) - first_token;
    char* const target = first_ + uint64_t(first_token) * row_bytes_;
    const bool swapped = lane_id() & 16;  // see feature_in_warp
    const auto for_each_token = [&](auto write_token) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        write_token(8 * i, finish_[0](fours[i].x), finish_[1](fours[i].z));
        write_token(8 * i + 1, finish_[0](fours[i].y), finish_[1](fours[i].w));
      }
    };
    // Left to itself, the compiler spends four times the code on a branch and 64-bit arithmetic.
#define NC_STORE(TYPE, VALUE)                                                               \
  asm volatile(                                                                             \
      "{ .reg .pred p; .reg .b64 at; setp.lt.s32 p, %0, %1; mad.wide.u32 at, %0, %2, %3;\n" \
      "  @p st.global." TYPE " [at], %4; }" ::"r"(token),                                   \
      "r"(tokens), "r"(row_bytes_), "l"(target), "r"(VALUE))
    if (gate_.partner) {
      for_each_token([&](int token, float a, float b) {
        NC_STORE("b16", pack_pair(Widen::kDType, apply_gate(gate_, swapped ? b : a, swapped ? a : b), 0));
      });
    } else {
      for_each_token([&](int token, float a, float b) {
        const uint32_t pair = pack_pair(Widen::kDType, a, b);
        NC_STORE("b32", __funnelshift_l(pair, pair, lane_id() & 16));
      });
    }
#undef NC_STORE
  }

  // Uses up the sums. They move down the registers, so that this is a loop and not a long stretch of cold
  // code.
  template <int kMostTokens>
  __device__ void write_all(wgmma::TokenSums& sums, int tokens) const {
#pragma unroll 1
    for (int first = 0; 8 * first < tokens; first += kAtOnce) {
      write(first, first + kAtOnce, {four_of(sums, 0), four_of(sums, 1), four_of(sums, 2), four_of(sums, 3)});
#pragma unroll
      for (int i = 4 * kAtOnce; i < kMostTokens / 2; ++i) sums[i - 4 * kAtOnce] = sums[i];
    }
  }

 private:
  __device__ static int feature_of(const Gemm& gemm, const Tile& tile, int warp, int row) {
    return min(tile.first_feature + warp * kWarpRows + feature_in_warp(lane_id() / 4, row),
               gemm.features - 1);
  }

  __device__ static Widen::Finish finish_of(const Gemm& gemm, const Tile& tile, int warp, int row) {
    const int feature = feature_of(gemm, tile, warp, row);
    return {Widen::kScaled ? 1 : __ldg(gemm.scales_of(tile.group, feature)),
            gemm.bias ? unpack_pair(Widen::kDType, __ldg(gemm.bias_of(tile.group, feature))).x : 0};
  }

  const Gate& gate_;
  const Widen::Finish finish_[2];
  const uint32_t row_bytes_;
  char* first_;
  int tokens_;
};

}  // namespace narrowcast
