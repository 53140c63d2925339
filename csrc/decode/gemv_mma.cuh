// One warp's work in a stage. The weights are the MMA's A, and up to eight tokens its B. Codes are only
// shifted into fp16, and their scales apply to the fp32 sums.
#pragma once

#include "common/dequant.cuh"
#include "common/ptx/mma.cuh"
#include "decode/gemv_tokens.cuh"

namespace narrowcast {

template <typename Format>
class GemvMma {
  using Layout = GemvLayout<Format>;
  using Dequant = Dequantizer<Format, DType::kFloat16, kHasGlobalScale<Format>>;
  static constexpr int kBits = Format::kBits;
#if __CUDA_ARCH__ >= 890
  static constexpr bool kHasConversion = std::is_same_v<Format, Fp8E4M3>;
#else
  static constexpr bool kHasConversion = false;
#endif

 public:
  // The MMA's columns past the last token repeat it, and are dropped.
  __device__ GemvMma(const ScaleLayout& scales, int m) : scales_(scales) {
    const int lane = lane_id();
    codes_ = lane % kTileN * Layout::kRowPitch + lane / kTileN * 16;
    tokens_ = min(kBits == 8 ? lane / 4 : lane % 8, m - 1) * Layout::kTokenPitch +
              (kBits == 8 ? lane % 4 * 8 : lane / 8 * 16);
    for (int i = 0; i < 2; ++i)
      inverses_[i] = min(lane % 4 * 2 + i, m - 1) * Layout::kTokenPitch + Layout::kTokenBytes;
  }

  // `sums` are of rows lane / 4 and 8 more, by tokens lane % 4 x 2 and the next.
  __device__ void multiply(uint32_t stage, uint32_t tokens, int column, float (&sums)[4]) const {
    float in_stage[4] = {};
    const int group = scales_.half_columns ? scales_.half_columns : 1 << min(scales_.log_columns, 8);
    if (kBits == 16 || kHasGlobalScale<Format> || group >= 4 * kRun) {
      multiply_groups<4>(stage, tokens, column, in_stage);
    } else {
      multiply_groups<1>(stage, tokens, column, in_stage);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits < 16 && !kHasConversion) in_stage[i] *= typename Dequant::OutputScale(1, 0).first;
      sums[i] = fmaf(in_stage[i], load_shared<float>(tokens + inverses_[i % 2]), sums[i]);
    }
  }

 private:
  using Pieces =
      uint32_t[(kBits + 3) / 4][4];  // of two runs: a lane's word of 16 bytes, in rows low, high, low, high

  // `kRuns` runs share a scale.
  template <int kRuns>
  __device__ void multiply_groups(uint32_t stage, uint32_t tokens, int column, float (&sums)[4]) const {
    Pieces pieces;
#pragma unroll
    for (int first = 0; first < kStageK; first += kRuns * kRun) {
      const float2 scales = scales_of(stage, column, first);
      float in_group[4] = {};
#pragma unroll
      for (int at = first; at < first + kRuns * kRun; at += kRun) {
        const int run = at / kRun % 2;
        if (run == 0) load_pieces(stage + codes_ + at * kBits / 8, pieces);
        uint32_t values[4];
        load_tokens(tokens + tokens_ + 2 * at, values);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const float2 own = kHasGlobalScale<Format> ? words_at(stage, at / (2 * kRun)) : scales;
          uint32_t weights[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) weights[i] = operand(pieces, run, 2 * step + i / 2, i % 2, own);
          mma<kOperands<Format>>(in_group, weights, values[2 * step], values[2 * step + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] = fmaf(in_group[i], step_of<Format>(i < 2 ? scales.x : scales.y), sums[i]);
    }
  }

  // Of a lane's two rows.
  __device__ static float2 words_at(uint32_t stage, int index) {
    const uint32_t word = stage + Layout::kScalesAt + index * Layout::kScalePitch + lane_id() / 4 * 4;
    return {load_shared<float>(word), load_shared<float>(word + kHalfTile * 4)};
  }

  // What multiplies the sums that start `at` columns into the stage.
  __device__ float2 scales_of(uint32_t stage, int column, int at) const {
    if constexpr (kBits == 16) return {1, 1};
    if constexpr (kHasGlobalScale<Format>) {
      const float2 global = words_at(stage, kStageK / (2 * kRun));
      return {Nvfp4::multiplier(global.x), Nvfp4::multiplier(global.y)};
    }
    const float2 words = words_at(stage, at >> scales_.log_columns);
    if constexpr (kBits == 8) return words;
    const uint32_t selector = scale_selector(scales_.half_columns, (column + at) & scales_.half_columns);
    const float2 selected{select_scale<Format>(__float_as_uint(words.x), selector),
                          select_scale<Format>(__float_as_uint(words.y), selector)};
    if constexpr (!kIsCompact<Format>) return selected;
    const float2 zeros = words_at(stage, ((kStageK - 1) >> scales_.log_columns) + 1);
    return {correct_scale(selected.x, scales_, __float_as_uint(zeros.x), column + at),
            correct_scale(selected.y, scales_, __float_as_uint(zeros.y), column + at)};
  }

  __device__ static void load_pieces(uint32_t address, Pieces& pieces) {
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) load_matrices(address + 32 * i, pieces[i]);
    if constexpr (kBits == 6) load_matrices(address + 32, reinterpret_cast<uint32_t (&)[2]>(pieces[1]));
  }

  __device__ static void load_tokens(uint32_t address, uint32_t (&values)[4]) {
    if constexpr (kBits == 8) {
      // A lane's word is four neighbouring codes, so it reads the four matching values of its token.
      const auto first = load_shared<uint2>(address), second = load_shared<uint2>(address + 32);
      values[0] = first.x, values[1] = first.y, values[2] = second.x, values[3] = second.y;
    } else {
      load_matrices(address, values);
    }
  }

  // Pair `j` of a run's four, in the low row or the high. INT4 and NVFP4 need the rows' `stored` scales.
  __device__ static uint32_t operand(const Pieces& pieces, int run, int j, int row, float2 stored) {
    if constexpr (kBits == 16) {
      return pieces[2 * run + j / 2][j % 2 * 2 + row];
    } else if constexpr (kHasConversion) {
      uint32_t halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
          : "=r"(halves)
          : "h"(uint16_t(pieces[run][j / 2 * 2 + row] >> j % 2 * 16)));
      return halves;
    } else if constexpr (kBits == 8) {
      return Dequant::convert(Dequant::unpack_fp8(pieces[run][j / 2 * 2 + row], j % 2), {});
    } else {
      const CodePair codes = Strands<Format>{pieces[0][2 * run + row], pieces[kBits / 6][row], run}.pair(j);
      if constexpr (kHasGlobalScale<Format>)
        return Dequant::convert(codes, Dequant::prepare_e4m3(stored.x, stored.y, 2 * run + j / 2), row);
      return Dequant::convert(codes, Dequant::prepare(stored.x, stored.y), row);
    }
  }

  const ScaleLayout& scales_;
  uint32_t codes_, tokens_, inverses_[2];  // this lane's, from the start of a stage and of a step's tokens
};

}  // namespace narrowcast
