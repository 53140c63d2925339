// The epilogue: scales a warp's sums, applies any bias, gated activation or residual, and stores them. It has
// no barrier, so other warps multiply meanwhile. A lane's sums come in fragments of four: its two channels by
// two tokens out of every eight.
#pragma once

#include "common/gated_activation.cuh"
#include "gemm/tile_scheduler.cuh"
#include "gemm/weight_only_sm90/stage.cuh"
#include "gemm/weight_only_sm90/tiling.h"

namespace narrowcast {

template <typename Dequant, int kMaxTileM>
class Epilogue {
  // NVFP4's global scales have a cache line each, too many for L1. A small tile leaves registers for them.
  static constexpr bool kHoldsScales = kHasGlobalScale<typename Dequant::Format> && kMaxTileM == kSmallTileM;

 public:
  // Scales and biases wait in L1 while a tile is multiplied. Returns the scales that wait in registers.
  __device__ static float2 prefetch_for(const Gemm& gemm, const Tile& tile, int warp) {
    const int n = n_of(gemm, tile, warp, lane_id() % 2);
    if (Dequant::kHasRowScale && !kHoldsScales) prefetch_to_l1(row_scale_of(gemm, tile, n));
    if (gemm.bias) prefetch_to_l1(gemm.bias_of(tile.group, n));
    const auto load = [&](int row) { return __ldg(row_scale_of(gemm, tile, n_of(gemm, tile, warp, row))); };
    return kHoldsScales ? float2{load(0), load(1)} : float2{1, 1};
  }

  __device__ Epilogue(const Gemm& gemm, const Fusion& fusion, const Tile& tile, int warp, float2 held)
      : activation_(gemm.activation),
        fusion_(fusion),
        output_(gemm.output),
        scale_{scale_of(gemm, tile, warp, 0, held.x), scale_of(gemm, tile, warp, 1, held.y)},
        row_bytes_(2 * gemm.output_n()) {
    const int n = tile.first_n + warp * kWarpRows + lane_id() / 4 * 2;
    first_ = static_cast<char*>(gemm.output) + int64_t(tile.first_m) * row_bytes_ +
             (activation_.up_offset ? n : 2 * n);
    tokens_ = n < gemm.n ? tile.m : 0;
  }

  // Writes fragments `first` to `end` from the first kFragments of `sums`, which it overwrites.
  template <int kFragments>
  __device__ void write(int first, int end, float* sums) const {
    const int first_m = 8 * first + lane_id() % 4 * 2;
    int tokens = min(tokens_, 8 * end) - first_m;
    char* target = first_ + uint64_t(first_m) * row_bytes_;
    const auto scaled = [&](int i, int row) { return scale_[row](sums[i / 2 * 4 + 2 * row + i % 2]); };
    // Left to itself, the compiler spends four times the code on a branch and 64-bit arithmetic.
#define NC_STORE(TYPE, I, VALUE)                                                            \
  asm volatile(                                                                             \
      "{ .reg .pred p; .reg .b64 at; setp.lt.s32 p, %0, %1; mad.wide.u32 at, %0, %2, %3;\n" \
      "  @p st.global." TYPE " [at], %4; }" ::"r"(I / 2 * 8 + I % 2),                       \
      "r"(tokens), "r"(row_bytes_), "l"(target), "r"(VALUE))
    const int swapped = lane_id() & 16;  // see n_in_warp
    if (kMaxTileM == kSmallTileM && fusion_.residual) {
      const char* residual =
          static_cast<const char*>(fusion_.residual) + (target - static_cast<char*>(output_));
      uint32_t pairs[2 * kFragments] = {};
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        const int token = i / 2 * 8 + i % 2;
        if (token < tokens)
          pairs[i] = __ldcg(reinterpret_cast<const uint32_t*>(residual + token * row_bytes_));
      }
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        const auto [a, b] = unpack_pair(Dequant::kDType, __funnelshift_l(pairs[i], pairs[i], swapped));
        const uint32_t pair = pack_pair(Dequant::kDType, fmaf(scaled(i, 0), fusion_.scale, a),
                                        fmaf(scaled(i, 1), fusion_.scale, b));
        NC_STORE("b32", i, __funnelshift_l(pair, pair, swapped));
      }
      return;
    }
    if (activation_.up_offset == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        if (i % 4 == 0 && first + i / 2 >= end) break;
        const uint32_t pair = pack_pair(Dequant::kDType, scaled(i, 0), scaled(i, 1));
        NC_STORE("b32", i, __funnelshift_l(pair, pair, swapped));
      }
      return;
    }
    // Unrolled, the activation would be too much code. So this loop shifts the sums down the registers.
    constexpr int kAtOnce = kFragments > 8 ? 2 : 1;
#pragma unroll 1
    for (; first < end;
         first += kAtOnce, tokens -= 8 * kAtOnce, target += 8 * kAtOnce * uint64_t(row_bytes_)) {
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const float a = scaled(i, 0), b = scaled(i, 1);
        NC_STORE("b16", i,
                 pack_pair(Dequant::kDType, activate(activation_, swapped ? b : a, swapped ? a : b), 0));
      }
#pragma unroll
      for (int i = 4 * kAtOnce; i < 4 * kFragments; ++i) sums[i - 4 * kAtOnce] = sums[i];
    }
#undef NC_STORE
  }

 private:
  __device__ static int n_of(const Gemm& gemm, const Tile& tile, int warp, int row) {
    return min(tile.first_n + warp * kWarpRows + n_in_warp(lane_id() / 4, row), gemm.n - 1);
  }

  __device__ static const float* row_scale_of(const Gemm& gemm, const Tile& tile, int n) {
    return gemm.scales_of(tile.group, n) + Dequant::row_scale_word(gemm.k);
  }

  __device__ static Dequant::OutputScale scale_of(const Gemm& gemm, const Tile& tile, int warp, int row,
                                                  float held) {
    const int n = n_of(gemm, tile, warp, row);
    return {Dequant::kHasRowScale && !kHoldsScales ? __ldg(row_scale_of(gemm, tile, n)) : held,
            gemm.bias ? unpack_pair(Dequant::kDType, __ldg(gemm.bias_of(tile.group, n))).x : 0};
  }

  const GatedActivation& activation_;
  const Fusion& fusion_;
  void* const& output_;
  const Dequant::OutputScale scale_[2];
  const uint32_t row_bytes_;
  char* first_;
  int tokens_;
};

}  // namespace narrowcast
