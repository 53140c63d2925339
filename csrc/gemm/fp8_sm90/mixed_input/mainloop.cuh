// The fast consumer's loop along K for FP6, FP4 and INT4 weights (W6A8, W4A8), which it converts to E4M3 in
// registers, as wgmma's A. A consumer converts while the other has the tensor cores.
//
// Lane q of a quad converts all of run q of a step, in its two rows, so it needs one scale and one load for
// each. Word i of the run is then its part of the step's wgmma i, and the tokens are interleaved to match.
//
// Group scales are folded into the weights, over a unit that the row's sums are kept in. The unit is taken
// from the first step, and holds until a scale is far from it. Only then does a warp stop to rescale its
// sums.
#pragma once

#include "common/divide.cuh"
#include "common/reduce.cuh"
#include "gemm/fp8_sm90/consumer.cuh"
#include "gemm/fp8_sm90/mixed_input/to_e4m3.cuh"
#include "gemm/scale_chunk.cuh"

namespace narrowcast {

// What shares a scale. A row's is left to the epilogue. With steps, a quad takes four steps' scales at once.
enum class ScaleSpan { kRow, kStep, kRun };

// The unit of a row's sums.
class Unit {
 public:
  float value = kSmallestUnit, inverse = 0;  // no scale fits at first
  float change = 1;                          // the previous unit over this one

  // Whether a group's values neither overflow E4M3 nor lose much among its subnormals.
  __device__ bool fits(float scale) const {
    const float ratio = fabsf(scale * inverse);
    return (ratio >= kMinRatio) & (ratio <= kMaxRatio);
  }

  // Takes the unit for the largest scale of a quad.
  __device__ void move_to(float scale, bool is_only) {
    const float previous = value;
    floor_ = fmaxf(floor_, previous * kFloorShare);
    value = fmaxf(unit_for(team_max(fabsf(scale), 4), is_only), floor_);
    inverse = approximate_reciprocal(value), change = previous * inverse;
  }

 private:
  static constexpr float kMinRatio = 0x1p-3f;
  // A unit is at least this share of any earlier one. That keeps the sums finite when a step is all but zero.
  static constexpr float kFloorShare = 0x1p-32f;

  float floor_ = kSmallestUnit;
};

// One of a lane's two rows of weights: its run of the current step, and its scales along K.
template <typename Format, ScaleSpan kSpan>
class WeightRow {
 public:
  using Converter =
      std::conditional_t<kSpan == ScaleSpan::kRow, ExactConverter<Format>, ScalingConverter<Format>>;

  Unit unit;
  float stored;        // this lane's scale
  uint32_t zeros = 0;  // CompactInt4's, of the current chunk

  // Words is uint4 for a whole run, or uint2 for half.
  template <typename Words>
  __device__ void read_codes(uint32_t first_piece) {
    reinterpret_cast<Words&>(run_.first_bytes) = load_shared<Words>(first_piece);
    if constexpr (Format::kBits == 6) {
      run_.run_in_block = lane_id() % 2;
      reinterpret_cast<Words&>(run_.third_bytes) =
          load_shared<Words>(first_piece + 32 - 16 * run_.run_in_block);
    }
  }

  // Only a stage with a new chunk holds one. Reading the others too saves a branch.
  __device__ void read_scale(uint32_t address, bool is_new, const ScaleLayout& layout, int column) {
    const uint32_t word = load_shared<uint32_t>(address);
    chunk_word_ = is_new ? word : chunk_word_;
    stored = select_scale<Format>(
        __shfl_sync(kWholeWarp, chunk_word_, column >> layout.log_columns, kScaleChunkWords),
        scale_selector(layout.half_columns, column & layout.half_columns));
  }

  __device__ float scale() const { return step_of<Format>(stored); }

  __device__ void prepare() { own_.prepare(scale() * unit.inverse, __float_as_uint(stored)); }

  __device__ void begin_step(int step) {
    converter_ = own_;
    if constexpr (kSpan == ScaleSpan::kStep) {
#pragma unroll
      for (uint32_t& word : converter_.table) word = __shfl_sync(kWholeWarp, word, step, 4);
    }
  }

  __device__ EightCodes convert(int word) const { return converter_(run_.strands(word)); }

 private:
  InterleavedRun<Format> run_;
  Converter own_, converter_;  // for this lane's scale, and for its run
  uint32_t chunk_word_ = 0;    // a quad holds its row's chunk, a word to a lane
};

// Each width has its own loop. That takes most kernels past 64 KB, yet is faster than choosing a width at
// each step. A kernel that splits K has half the widths. kCorrects is for scales that need correct_scale.
template <typename Format, ScaleSpan kSpan, bool kCorrects, KSplit kSplitOfK>
class MixedInputMainloop {
  using Row = WeightRow<Format, kSpan>;
  using Words =
      std::conditional_t<kSplitOfK == KSplit::kConsumers, uint2, uint4>;  // of a run, for a consumer
  static constexpr int kRowBytes = kStep * Format::kBits / 8, kWgmmas = sizeof(Words) / sizeof(uint32_t);
  // Words that are converted while the step before is multiplied. That only pays if they are cheap.
  static constexpr int kAhead = kSpan == ScaleSpan::kRow || std::is_same_v<Format, Fp4E2M1> ? kWgmmas / 2 : 0;

 public:
  static constexpr KSplit kSplit = kSplitOfK;
  static constexpr int kMaxTileM = wgmma::kMaxColumns, kStepM = kSplit == KSplit::kNone ? 32 : kStoreBoxM;
  static constexpr int kWeightBits = Format::kBits;
  static constexpr bool kRagged = false, kStagesScales = kSpan != ScaleSpan::kRow;
  static constexpr float kUnit = Row::Converter::kUnit;

  Pipeline pipeline;

  __device__ MixedInputMainloop(const Parameters& p, const Pipeline& pipeline, int consumer)
      : pipeline(pipeline),
        p_(p),
        release_(p),
        first_word_(kSplit == KSplit::kConsumers ? consumer * kWgmmas : 0) {}

  __device__ __forceinline__ void run(const Tile& tile, Steps steps, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    const int first_row = upper_row<kSplit>(), run = lane_id() % 4;
    const int first_piece = InterleavedRun<Format>::first_piece(run);
    codes_ = in_register(TensorMap::swizzled(first_row * kRowBytes + first_piece * 16, kRowBytes) +
                         first_word_ * sizeof(uint32_t));
    scales_ = in_register(p_.scales_offset + channel_in(p_.gemm, first_row) * kScaleChunkBytes +
                          run * sizeof(float));
    first_column_ = in_register(run * (kSpan == ScaleSpan::kStep ? kStep : kRun));
    rows_[0] = rows_[1] = {};

    read(steps.first, true);
    convert<0, kAhead>();
    wgmma::with_width<kStepM, kMaxTileM, kStepM>(tile.m, [&](auto width) __attribute__((always_inline)) {
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step) multiply_step<width.value>(step, steps, sums);
    });
    if constexpr (kStagesScales)
      weight_scales[0] = rows_[0].unit.value, weight_scales[1] = rows_[1].unit.value;
  }

 private:
  // No wgmma is left running for the next step, since ptxas would then set aside registers for each width's
  // weights.
  template <int kTileM>
  __device__ __forceinline__ void multiply_step(int step, Steps steps, wgmma::Sums<kMaxTileM>& sums) {
    const uint64_t tokens =
        wgmma::descriptor(pipeline.stage() + p_.tokens_offset) + first_word_ * wgmma::kNextK;
    pipeline.advance();
    if constexpr (kAhead > 0) start_multiplying<kTileM, 0, kAhead>(sums, tokens, step > steps.first);
    convert<kAhead, kWgmmas>();
    start_multiplying<kTileM, kAhead, kWgmmas>(sums, tokens, step > steps.first);
    bool has_new_units = false;
    if (step + 1 != steps.end) {
      has_new_units = read(step + 1, false);
      wgmma::wait<1>();
      convert<0, kAhead>();
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    __syncwarp();  // all lanes have read the stage
    release_(pipeline.previous_empty(), kStagesScales);
    if (has_new_units) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kTileM / 2; ++i) sums[i] *= rows_[i / 2 % 2].unit.change;
      wgmma::pin(sums);
    }
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void convert() {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      const EightCodes upper = rows_[0].convert(i), lower = rows_[1].convert(i);
      weights_[i] = {upper.even, lower.even, upper.odd, lower.odd};
      wgmma::pin(weights_[i]);
    }
  }

  template <int kTileM, int kFirst, int kEnd>
  __device__ __forceinline__ void start_multiplying(float* sums, uint64_t tokens, bool accumulate) const {
    wgmma::begin();
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i)
      wgmma::multiply<kTileM>(sums, weights_[i], tokens + i * wgmma::kNextK, i > 0 || accumulate);
    wgmma::commit();
  }

  // Returns whether the warp's rows have new units.
  __device__ __forceinline__ bool read(int step, bool is_first) {
    pipeline.wait_until_full();
    const uint32_t stage = shared_address(pipeline.stage());
#pragma unroll
    for (int r = 0; r < 2; ++r) rows_[r].template read_codes<Words>(stage + codes_ + 8 * r * kRowBytes);
    bool has_new_units = false;
    if constexpr (kStagesScales) {
      if (kSpan == ScaleSpan::kRun || is_first || step % 4 == 0) {
        read_scales(step, is_first, stage);
        has_new_units = take_scales();
      }
      rows_[0].begin_step(step), rows_[1].begin_step(step);
    }
    return has_new_units;
  }

  __device__ __forceinline__ void read_scales(int step, bool is_first, uint32_t stage) {
    const ScaleLayout& layout = p_.gemm.scale_layout;
    const bool is_new = is_first || starts_scale_chunk(step * kStep, layout);
    const int column = kSpan == ScaleSpan::kRun ? step * kStep + first_column_
                                                : min((step & -4) * kStep + first_column_, p_.gemm.k - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      rows_[r].read_scale(stage + scales_ + channel_in(p_.gemm, 8 * r) * kScaleChunkBytes, is_new, layout,
                          column);
    if constexpr (kCorrects) {
      const uint32_t zeros = stage + (scales_ / kScaleChunkBytes + p_.tile_n) * kScaleChunkBytes +
                             offset_in_zeros_chunk(step * kStep, layout);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (is_new && layout.zeros_at)
          rows_[r].zeros = load_shared<uint32_t>(zeros + channel_in(p_.gemm, 8 * r) * kScaleChunkBytes);
        rows_[r].stored = correct_scale(rows_[r].stored, layout, rows_[r].zeros, column);
      }
    }
  }

  __device__ __forceinline__ bool take_scales() {
    auto& [upper, lower] = rows_;
    const bool fit = __all_sync(kWholeWarp, upper.unit.fits(upper.scale()) & lower.unit.fits(lower.scale()));
    if (!fit) [[unlikely]] {
      const bool is_only = group_columns(p_.gemm.scale_layout) >= p_.gemm.k;
      upper.unit.move_to(upper.scale(), is_only), lower.unit.move_to(lower.scale(), is_only);
    }
    upper.prepare(), lower.prepare();
    return !fit;
  }

  const Parameters& p_;
  const Release release_;
  const int first_word_;
  Row rows_[2];
  uint4 weights_[kWgmmas];
  uint32_t codes_, scales_;  // this lane's, in a stage
  int first_column_;         // of its scale, in a step or in four
};

}  // namespace narrowcast
