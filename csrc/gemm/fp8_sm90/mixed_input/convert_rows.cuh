// Converts rows of narrow weights to E4M3 in memory, in the order of the interleaved tokens. A warp takes a
// row, a quad a step and a lane a run.
#pragma once

#include "common/divide.cuh"
#include "gemm/fp8_sm90/block.cuh"
#include "gemm/fp8_sm90/mixed_input/to_e4m3.cuh"

namespace narrowcast {

constexpr int kWarpSteps = kWarpSize / 4;

// A lane's run of codes, and its scale.
template <typename Format>
class ScaledRun {
 public:
  __device__ void load(const uint8_t* codes, const float* scales, const ScaleLayout& layout, int run) {
    run_.load(codes, run);
    word_ = __float_as_uint(__ldg(scales + (run * kRun >> layout.log_columns)));
    if (kHasZeroPoint<Format> && layout.zeros_at)
      zeros_ = __float_as_uint(__ldg(scales + layout.zeros_word(run * kRun)));
    layout_ = &layout, column_ = run * kRun;
  }

  __device__ float largest_scale() const { return fabsf(scale()); }

  __device__ void convert(float inverse_unit, EightCodes (&codes)[4]) const {
    ScalingConverter<Format> converter;
    converter.prepare(scale() * inverse_unit, __float_as_uint(stored()));
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = converter(run_.strands(i));
  }

 private:
  __device__ float stored() const {
    const uint32_t bytes = scale_selector(layout_->half_columns, column_ & layout_->half_columns);
    const float selected = select_scale<Format>(word_, bytes);
    return kHasZeroPoint<Format> ? correct_scale(selected, *layout_, zeros_, column_) : selected;
  }
  __device__ float scale() const { return step_of<Format>(stored()); }

  InterleavedRun<Format> run_;
  uint32_t word_, zeros_ = 0;
  const ScaleLayout* layout_;
  int column_;
};

// A run of NVFP4 is two groups. The row's global scale is left to its unit.
template <>
class ScaledRun<Nvfp4> {
 public:
  __device__ void load(const uint8_t* codes, const float* scales, const ScaleLayout&, int run) {
    run_.load(codes, run);
    stored_ = __ldg(reinterpret_cast<const uint16_t*>(scales) + run);
  }

  __device__ float largest_scale() const {
    const float2 scales = Fp8E4M3::decode_pair(stored_);
    return fmaxf(fabsf(scales.x), fabsf(scales.y));
  }

  __device__ void convert(float inverse_unit, EightCodes (&codes)[4]) const {
    const float2 scales = Fp8E4M3::decode_pair(stored_);
    ScalingConverter<Nvfp4> first, second;
    first.prepare(scales.x * inverse_unit, 0), second.prepare(scales.y * inverse_unit, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Codes 0 and 1 of a strand are in the first group.
      const EightCodes a = first(run_.strands(i)), b = second(run_.strands(i));
      codes[i] = {select_bits(0x00ff00ff, a.even, b.even), select_bits(0x00ff00ff, a.odd, b.odd)};
    }
  }

 private:
  InterleavedRun<Nvfp4> run_;
  uint32_t stored_;
};

// Of a step's 16-byte pieces, piece 2 i is its quad's even codes of word i, and piece 2 i + 1 the odd ones.
// Neighbouring lanes swap a word, so that a quad's store fills a sector. The GEMM leaves no shared memory.
__device__ inline void store_step(const EightCodes (&codes)[4], uint8_t* step, bool exists) {
  const bool is_odd = lane_id() % 2;
  uint2* const target = reinterpret_cast<uint2*>(step) + 2 * is_odd + lane_id() / 2 % 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto [even, odd] = codes[i];
    const uint32_t swapped = __shfl_xor_sync(kWholeWarp, is_odd ? even : odd, 1);
    const uint2 words{is_odd ? swapped : even, is_odd ? odd : swapped};
    if (exists) target[4 * i] = words;
  }
}

template <typename Format>
__device__ const uint8_t* codes_of(const Gemm& gemm, int group, int channel) {
  return gemm.codes +
         (int64_t(group) * gemm.n + gemm.activation.row_of(channel)) * (gemm.k / 8 * Format::kBits);
}

// A quarter of the unit for a row's largest scale, which leaves the others more room above the subnormals.
template <typename Format>
__device__ float unit_of_row(const Gemm& gemm, int group, int channel) {
  float largest = 0;
#pragma unroll 4
  for (int run = lane_id(); run < gemm.k / kRun; run += kWarpSize) {
    ScaledRun<Format> probe;  // whose codes are not used, and so not loaded
    probe.load(gemm.codes, gemm.scales_of(group, channel), gemm.scale_layout, run);
    largest = fmaxf(largest, probe.largest_scale());
  }
  const bool is_only = !kHasGlobalScale<Format> && group_columns(gemm.scale_layout) >= gemm.k;
  largest = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest)));
  return fmaxf(unit_for(largest, is_only) / 4, kSmallestUnit);
}

// Writes `count` rows, as E4M3 codes padded to whole steps and a scale each. kStops skips what a batch has
// past a row's end. A warp that has few others to hide its latency does not.
template <typename Format, bool kStops>
__device__ __forceinline__ void convert_rows(const Gemm& gemm, int group, int channel, int count,
                                             uint8_t* codes, float* scales) {
  constexpr int kBatch = 4;  // runs that a lane has in flight
  const int runs = gemm.k / kRun, steps = ceil_div(gemm.k, kStep);
  int first = 0;
  ScaledRun<Format> batch[kBatch];
  float global_scale;
  const auto load = [&] {
    const float* const stored = gemm.scales_of(group, channel);
    if (kHasGlobalScale<Format>) global_scale = __ldg(stored + Nvfp4::global_scale_word(gemm.k));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // Past the end of a row the codes meet zero tokens, and the row's last run is repeated.
      const int run = min(4 * (first + i * kWarpSteps) + lane_id(), runs - 1);
      batch[i].load(codes_of<Format>(gemm, group, channel), stored, gemm.scale_layout, run);
    }
  };
  float inverse_unit;
#pragma unroll 1
  for (load();; load()) {  // at the top of the loop, ptxas would put off each load until its use
    if (first == 0) {
      const float unit = unit_of_row<Format>(gemm, group, channel);
      const float factor = kHasGlobalScale<Format> ? Nvfp4::multiplier(global_scale) : 1;
      if (lane_id() == 0) *scales = unit * factor * ScalingConverter<Format>::kUnit;
      inverse_unit = approximate_reciprocal(unit);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (kStops && i > 0 && first + i * kWarpSteps >= steps) break;
      const int step = first + i * kWarpSteps + lane_id() / 4;
      EightCodes converted[4];
      batch[i].convert(inverse_unit, converted);
      store_step(converted, codes + step * kStep, step < steps);
    }
    if ((first += kBatch * kWarpSteps) < steps) continue;
    if (--count == 0) return;
    first = 0, ++channel, codes += steps * kStep, ++scales;
  }
}

}  // namespace narrowcast
