// One warp's work in a stage: 32 of N by all of the tile's M, over a slice of K. The operands are swapped:
// the weights are the MMA's A, and the tokens its narrower B.
#pragma once

#include "common/ptx/mma.cuh"
#include "gemm/weight_only_sm80/stage.cuh"

namespace narrowcast {

template <typename Stage>
class WarpMma {
  using Dequant = Stage::Dequant;
  static constexpr int kMmasAlongM = Stage::kTileM / 8;
  static constexpr bool kIsNvfp4 = kHasGlobalScale<typename Dequant::Format>;
  static constexpr bool kCompact = kIsCompact<typename Dequant::Format>;

 public:
  const int slice, first_n;

  __device__ WarpMma(int warp, int log_scale_columns)
      : slice(warp % Stage::kSlices), first_n(warp / Stage::kSlices * kWarpN) {
    const int lane = lane_id(), column = slice * kWarpK;
    codes_ = (first_n + lane) * Stage::kCodePitch + column * Stage::kBits / 8;
    const int token = Stage::kBits == 8 ? lane / 4 : lane % 8;
    tokens_ = Stage::kTokensAt + token * Stage::kTokenPitch + 2 * column +
              (Stage::kBits == 8 ? lane % 4 * 8 : lane / 8 * 16);
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
      scales_[run] = Stage::kScalesAt + ((column + run * kRun) >> log_scale_columns) * Stage::kScalePitch +
                     (first_n + lane / 4 * 4) * sizeof(float);
    }
    zeros_ = Stage::kZerosAt + (column >> (log_scale_columns + 2)) * Stage::kScalePitch +
             (first_n + lane / 4 * 4) * sizeof(float);
    if constexpr (Stage::kHoldsAddresses) {
      codes_ = in_register(codes_), tokens_ = in_register(tokens_), scales_[0] = in_register(scales_[0]);
      uint32_t& other = kCompact ? zeros_ : scales_[1];
      other = in_register(other);
    }
  }

  __device__ void multiply(const Gemm& gemm, uint32_t stage, int stage_column) {
    const int column = stage_column + slice * kWarpK;
    if (column + kWarpK <= gemm.k) {
      multiply_runs<kWarpRuns>(stage, column, gemm.scale_layout);
    } else if (kBlockCodes<typename Dequant::Format> == kRun && column < gemm.k) {
      multiply_runs<1>(stage, column, gemm.scale_layout);
    }
  }

  // Calls function(token, n, the sums of channel n and the next three).
  template <typename Function>
  __device__ void for_each_fragment(Function function) const {
#pragma unroll
    for (int i = 0; i < 2 * kMmasAlongM; ++i) {
      const auto &first = sums_[i / 2][0], &second = sums_[i / 2][1];
      function(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, first_n + lane_id() / 4 * 4,
               float4{first[i % 2], first[i % 2 + 2], second[i % 2], second[i % 2 + 2]});
    }
  }

 private:
  template <int kRuns>
  __device__ void multiply_runs(uint32_t stage, int column, const ScaleLayout& layout) {
    uint32_t pieces[kWarpK * Stage::kBits / 128][4];  // a lane's word of each 16 bytes of its four rows
#pragma unroll
    for (int i = 0; i < kRuns * kRun * Stage::kBits / 128; ++i)
      load_matrices(stage + codes_ + 16 * i, pieces[i]);
    // In NVFP4 a word has a row's four scales for this slice. Each lane of a quad converts one of them.
    typename Dequant::Scales own[2];
    if constexpr (kIsNvfp4) {
      const auto stored = load_shared<float4>(stage + scales_[0]);
      own[0] = Dequant::prepare_e4m3(stored.x, stored.y, lane_id() % 4);
      own[1] = Dequant::prepare_e4m3(stored.z, stored.w, lane_id() % 4);
    }
    uint32_t words[4], zeros[2];  // in CompactInt4, both runs' scales are in one word
    if constexpr (kCompact) read_compact_scales(stage, column, layout, words, zeros);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      typename Dequant::Scales scales[2];
      const bool low = ~(column | run * kRun) & layout.half_columns;
      if constexpr (kCompact) {
        scales[0] = Dequant::prepare_compact(words[0], words[1], zeros[0], low);
        scales[1] = Dequant::prepare_compact(words[2], words[3], zeros[1], low);
      } else if constexpr (Dequant::kScaled && !kIsNvfp4) {
        const auto stored = load_shared<float4>(stage + scales_[run]);
        scales[0] = Dequant::prepare(stored.x, stored.y, low);
        scales[1] = Dequant::prepare(stored.z, stored.w, low);
      }
      uint32_t weights[2][2][4];  // [half of the run][pair of rows]
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int j = i / 4, row = i % 4;
        if (kIsNvfp4 && j % 2 == 0 && row % 2 == 0)
          scales[row / 2] = Dequant::from_lane(own[row / 2], 2 * run + j / 2);
        CodePair codes;
        if constexpr (Stage::kBits == 8) {
          codes = Dequant::unpack_fp8(pieces[2 * run + j / 2][row], j % 2);
        } else {
          codes = Strands<typename Dequant::Format>{pieces[run][row], pieces[Stage::kBits / 2 - 1][row], run}
                      .pair(j);
        }
        weights[j / 2][row / 2][j % 2 * 2 + row % 2] = Dequant::convert(codes, scales[row / 2], row % 2);
      }
#pragma unroll
      for (int step_m = 0; step_m < kMmasAlongM; ++step_m) {
        uint32_t tokens[4];
        read_tokens(stage + tokens_ + step_m * 8 * Stage::kTokenPitch + run * 2 * kRun, tokens);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          mma<Dequant::kDType>(sums_[step_m][i % 2], weights[i / 2][i % 2], tokens[i / 2 * 2],
                               tokens[i / 2 * 2 + 1]);
        }
      }
    }
  }

  // A word of scales for each of a lane's rows, and the zero points of each pair of rows.
  __device__ void read_compact_scales(uint32_t stage, int column, const ScaleLayout& layout,
                                      uint32_t (&words)[4], uint32_t (&zeros)[2]) const {
    const auto stored = load_shared<uint4>(stage + scales_[0]);
    words[0] = stored.x, words[1] = stored.y, words[2] = stored.z, words[3] = stored.w;
    Dequant::convert_scales(words, layout.is_fp16);
    zeros[0] = zeros[1] = SymmetricInt4::kZero * 0x110011;
    if (layout.zeros_at) {
      const auto all = load_shared<uint4>(stage + zeros_);
      const uint32_t bytes = 0x4400 + (column >> layout.log_columns & 3) * 0x1111;
      zeros[0] = __byte_perm(all.x, all.y, bytes), zeros[1] = __byte_perm(all.z, all.w, bytes);
    }
  }

  // In FP8 a lane's word is four neighbouring codes. The order within a dot product is free, so the lane
  // reads the four matching values of each token.
  __device__ static void read_tokens(uint32_t address, uint32_t (&tokens)[4]) {
    if constexpr (Stage::kBits == 8) {
      const auto first = load_shared<uint2>(address), second = load_shared<uint2>(address + 32);
      tokens[0] = first.x, tokens[1] = first.y, tokens[2] = second.x, tokens[3] = second.y;
    } else {
      load_matrices(address, tokens);
    }
  }

  uint32_t codes_, tokens_, scales_[kWarpRuns], zeros_;  // this lane's, from the start of a stage
  float sums_[kMmasAlongM][2][4] = {};
};

}  // namespace narrowcast
