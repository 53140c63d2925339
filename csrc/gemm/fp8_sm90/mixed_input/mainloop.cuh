// The fast consumer's loop along K for FP6, FP4 and INT4 weights (W6A8, W4A8), which it converts to E4M3 in
// registers, as wgmma's A.
//
// Lane q of a quad converts all of run q of a step, in its two rows, so it needs one scale and one load for
// each. Word i of the run is then its part of the step's wgmma i, and the tokens are interleaved to match.
//
// Group scales take no second set of sums. The sums are kept in units of the current step's scale, and are
// multiplied in place when that changes, while the other consumer has the tensor cores. Folding the scales
// into the E4M3 weights instead would round them again, which adds as much error as FP8 weights have.
#pragma once

#include "common/divide.cuh"
#include "common/reduce.cuh"
#include "gemm/fp8_sm90/consumer.cuh"
#include "gemm/fp8_sm90/mixed_input/to_e4m3.cuh"
#include "gemm/scale_chunk.cuh"

namespace narrowcast {

// What shares a scale. A row's is left to the epilogue. With runs, a step's scale is the largest of its four.
enum class ScaleSpan { kRow, kStep, kRun };

// One of a lane's two rows of weights: its run of the current step, and its scales along K.
template <typename Format, ScaleSpan kSpan>
class WeightRow {
 public:
  using Converter =
      std::conditional_t<kSpan == ScaleSpan::kRun, ScalingConverter<Format>, ExactConverter<Format>>;

  float unit = 0;      // of the sums
  float change = 0;    // what the sums must be multiplied by before this step is added
  uint32_t zeros = 0;  // CompactInt4's, of the current chunk

  __device__ void read_codes(uint32_t first_piece) {
    reinterpret_cast<uint4&>(run_.first_bytes) = load_shared<uint4>(first_piece);
    if constexpr (Format::kBits == 6) {
      run_.run_in_block = lane_id() % 2;
      reinterpret_cast<uint4&>(run_.third_bytes) =
          load_shared<uint4>(first_piece + 32 - 16 * run_.run_in_block);
    }
  }

  // Only a stage with a new chunk holds one. Reading the others too saves a branch.
  __device__ void read_scale_chunk(uint32_t address, bool is_new) {
    const uint32_t word = load_shared<uint32_t>(address);
    chunk_word_ = is_new ? word : chunk_word_;
  }

  // The run's scale is in word `index` of its row, and `bytes` selects it there.
  __device__ float select(int index, uint32_t bytes) const {
    return select_scale<Format>(__shfl_sync(kWholeWarp, chunk_word_, index, kScaleChunkWords), bytes);
  }

  __device__ void take_scale(float stored) {
    const float scale = step_of<Format>(stored);
    const float of_step = kSpan == ScaleSpan::kRun ? team_max(fabsf(scale), 4) : scale, previous = unit;
    floor_ = fmaxf(floor_, fabsf(of_step) * kFloorShare);
    unit = fabsf(of_step) < floor_ ? floor_ : of_step;
    const float inverse = approximate_reciprocal(unit);
    change = previous * inverse;
    converter_.prepare(scale * inverse, __float_as_uint(stored));
  }

  __device__ EightCodes convert(int word) const { return converter_(run_.strands(word)); }

 private:
  InterleavedRun<Format> run_;
  Converter converter_;
  uint32_t chunk_word_ = 0;  // a quad holds its row's chunk, a word to a lane
  float floor_ = kSmallestUnit;
};

// Each width has its own loop. That takes most kernels past 64 KB, yet is faster than choosing a width at
// each step. A kernel that splits K has half the widths. kCorrects is for scales that need correct_scale.
template <typename Format, ScaleSpan kSpan, bool kCorrects, bool kSplits>
class MixedInputMainloop {
  using Row = WeightRow<Format, kSpan>;
  static constexpr int kRowBytes = kStep * Format::kBits / 8, kWgmmas = kStep / wgmma::kK;

 public:
  static constexpr int kMaxTileM = wgmma::kMaxColumns, kStepM = (kSplits ? 4 : 2) * wgmma::kColumnStep;
  static constexpr int kWeightBits = Format::kBits;
  static constexpr bool kRagged = false, kStagesScales = kSpan != ScaleSpan::kRow, kSplitsK = kSplits;
  static constexpr float kUnit = Row::Converter::kUnit;

  Pipeline pipeline;

  __device__ MixedInputMainloop(const Parameters& p, const Pipeline& pipeline, int)
      : pipeline(pipeline), p_(p), release_(p) {}

  __device__ __forceinline__ void run(const Tile& tile, Steps steps, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    const int first_row = threadIdx.x / kWarpSize * 16 + lane_id() / 4, run = lane_id() % 4;
    const int first_piece = InterleavedRun<Format>::first_piece(run);
    codes_ = in_register(TensorMap::swizzled(first_row * kRowBytes + first_piece * 16, kRowBytes));
    scales_ = in_register(p_.scales_offset + channel_in(p_.gemm, first_row) * kScaleChunkBytes +
                          run * sizeof(float));
    first_column_ = kSpan == ScaleSpan::kRun ? in_register(run * kRun) : 0;
    rows_[0] = rows_[1] = {};

    read(steps.first, true);
    wgmma::with_width<kStepM, kMaxTileM, kStepM>(tile.m, [&](auto width) __attribute__((always_inline)) {
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step) multiply_step<width.value>(step, steps, sums);
    });
    if constexpr (kStagesScales) weight_scales[0] = rows_[0].unit, weight_scales[1] = rows_[1].unit;
  }

 private:
  // Converts a step while the other consumer has the tensor cores, and reads the next while it is multiplied.
  template <int kTileM>
  __device__ __forceinline__ void multiply_step(int step, Steps steps, wgmma::Sums<kMaxTileM>& sums) {
    const uint64_t tokens = wgmma::descriptor(pipeline.stage() + p_.tokens_offset);
    pipeline.advance();
    uint4 weights[kWgmmas];
#pragma unroll
    for (int i = 0; i < kWgmmas; ++i) {
      const EightCodes upper = rows_[0].convert(i), lower = rows_[1].convert(i);
      weights[i] = {upper.even, lower.even, upper.odd, lower.odd};
      wgmma::pin(weights[i]);
    }
    if constexpr (kStagesScales) rescale<kTileM>(sums, rows_[0].change, rows_[1].change);
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kWgmmas; ++i)
      wgmma::multiply<kTileM>(sums, weights[i], tokens + i * wgmma::kNextK, i > 0 || step > steps.first);
    wgmma::commit();
    if (step + 1 != steps.end) read(step + 1, false);
    wgmma::wait<0>();
    wgmma::pin(sums);
    __syncwarp();  // all lanes have read the stage
    release_(pipeline.previous_empty(), kStagesScales);
  }

  __device__ __forceinline__ void read(int step, bool is_first) {
    pipeline.wait_until_full();
    const uint32_t stage = shared_address(pipeline.stage());
#pragma unroll
    for (int r = 0; r < 2; ++r) rows_[r].read_codes(stage + codes_ + 8 * r * kRowBytes);
    if constexpr (kStagesScales) {
      const ScaleLayout& layout = p_.gemm.scale_layout;
      const bool is_new = is_first || starts_scale_chunk(step * kStep, layout);
#pragma unroll
      for (int r = 0; r < 2; ++r)
        rows_[r].read_scale_chunk(stage + scales_ + channel_in(p_.gemm, 8 * r) * kScaleChunkBytes, is_new);
      const int column = step * kStep + first_column_;
      const uint32_t bytes = scale_selector(layout.half_columns, column & layout.half_columns);
      float stored[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) stored[r] = rows_[r].select(column >> layout.log_columns, bytes);
      if constexpr (kCorrects) correct_scales(stored, step, is_new, stage);
#pragma unroll
      for (int r = 0; r < 2; ++r) rows_[r].take_scale(stored[r]);
    }
  }

  __device__ __forceinline__ void correct_scales(float (&stored)[2], int step, bool is_new, uint32_t stage) {
    const ScaleLayout& layout = p_.gemm.scale_layout;
    const uint32_t zeros = stage + (scales_ / kScaleChunkBytes + p_.tile_n) * kScaleChunkBytes +
                           offset_in_zeros_chunk(step * kStep, layout);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (is_new && layout.zeros_at)
        rows_[r].zeros = load_shared<uint32_t>(zeros + channel_in(p_.gemm, 8 * r) * kScaleChunkBytes);
      stored[r] = correct_scale(stored[r], layout, rows_[r].zeros, step * kStep + first_column_);
    }
  }

  const Parameters& p_;
  const Release release_;
  Row rows_[2];
  uint32_t codes_, scales_;  // this lane's, in a stage
  int first_column_;         // of its run, in a step
};

}  // namespace narrowcast
