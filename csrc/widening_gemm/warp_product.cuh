// One warp's work in a stage: 32 features by all its tokens, over a slice of its depth. The weights are on
// the MMA's long side.
#pragma once

#include "common/mma.cuh"
#include "widening_gemm/stage.cuh"

namespace narrowcast {

template <typename Stage>
class WarpProduct {
  using Widen = Stage::Widen;
  static constexpr int kEights = Stage::kTokens / 8;

 public:
  const int slice, first_feature;

  __device__ WarpProduct(int warp, int log_scale_columns)
      : slice(warp % Stage::kSlices), first_feature(warp / Stage::kSlices * kWarpFeatures) {
    const int lane = lane_id(), column = slice * kWarpDepth;
    codes_ = (first_feature + lane) * Stage::kCodePitch + column * Stage::kBits / 8;
    const int token = Stage::kBits == 8 ? lane / 4 : lane % 8;
    tokens_ = Stage::kTokensAt + token * Stage::kTokenPitch + 2 * column +
              (Stage::kBits == 8 ? lane % 4 * 8 : lane / 8 * 16);
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
      scales_[run] = Stage::kScalesAt + ((column + run * kRun) >> log_scale_columns) * Stage::kScalePitch +
                     (first_feature + lane / 4 * 4) * sizeof(float);
    }
  }

  __device__ void multiply(const Gemm& gemm, uint32_t stage, int stage_column) {
    const int column = stage_column + slice * kWarpDepth;
    if (column + kWarpDepth <= gemm.depth) {
      multiply_runs<kWarpRuns>(stage, column, gemm.scale_layout.half_columns);
    } else if (kBlockCodes<typename Widen::Format> == kRun && column < gemm.depth) {
      multiply_runs<1>(stage, column, gemm.scale_layout.half_columns);
    }
  }

  // Calls function(token, feature, the sums of that feature and the next three).
  template <typename Function>
  __device__ void for_each_four(Function function) const {
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const auto &first = sums_[i / 2][0], &second = sums_[i / 2][1];
      function(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, first_feature + lane_id() / 4 * 4,
               float4{first[i % 2], first[i % 2 + 2], second[i % 2], second[i % 2 + 2]});
    }
  }

 private:
  template <int kRuns>
  __device__ void multiply_runs(uint32_t stage, int column, int half_columns) {
    uint32_t pieces[kWarpDepth * Stage::kBits / 128][4];  // a lane's word of each 16 bytes of its four rows
#pragma unroll
    for (int i = 0; i < kRuns * kRun * Stage::kBits / 128; ++i)
      load_matrices(stage + codes_ + 16 * i, pieces[i]);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      typename Widen::Scales scales[2];
      if constexpr (Widen::kScaled) {
        const auto stored = load_shared<float4>(stage + scales_[run]);
        const bool low = ~(column | run * kRun) & half_columns;
        scales[0] = Widen::prepare(stored.x, stored.y, low);
        scales[1] = Widen::prepare(stored.z, stored.w, low);
      }
      uint32_t weights[2][2][4];  // [half of the run][pair of rows]
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int j = i / 4, row = i % 4;
        CodePair codes;
        if constexpr (Stage::kBits == 8) {
          codes = Widen::spread(pieces[2 * run + j / 2][row], j % 2);
        } else {
          codes =
              Strands<typename Widen::Format>{pieces[run][row], pieces[Stage::kBits / 2 - 1][row], run}.pair(
                  j);
        }
        weights[j / 2][row / 2][j % 2 * 2 + row % 2] = Widen::widen(codes, scales[row / 2], row % 2);
      }
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        uint32_t tokens[4];
        read_tokens(stage + tokens_ + eight * 8 * Stage::kTokenPitch + run * 2 * kRun, tokens);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          mma<Widen::kDType>(sums_[eight][i % 2], weights[i / 2][i % 2], tokens[i / 2 * 2],
                             tokens[i / 2 * 2 + 1]);
        }
      }
    }
  }

  // In FP8 a lane's word is four neighbouring codes. The order of a dot product is free, so it takes their
  // tokens.
  __device__ static void read_tokens(uint32_t address, uint32_t (&tokens)[4]) {
    if constexpr (Stage::kBits == 8) {
      const auto first = load_shared<uint2>(address), second = load_shared<uint2>(address + 32);
      tokens[0] = first.x, tokens[1] = first.y, tokens[2] = second.x, tokens[3] = second.y;
    } else {
      load_matrices(address, tokens);
    }
  }

  uint32_t codes_, tokens_, scales_[kWarpRuns];  // this lane's, from the start of a stage
  float sums_[kEights][2][4] = {};
};

}  // namespace narrowcast
