// The 16 values of a row that one thread quantizes. The kernels differ only in how they find the scale.
// The arithmetic equals ops/quant/reference.py's bit for bit.
#pragma once

#include "common/divide.cuh"
#include "common/dtype.cuh"
#include "common/reduce.cuh"
#include "quantize/chunk_codes.cuh"
#include "quantize/scales.cuh"

namespace narrowcast {

template <typename Format>
__device__ float clipped(float value) {
  return fminf(fmaxf(value, -Format::kLargest), Format::kLargest);
}

__device__ inline void divide(float (&values)[kChunkValues], float scale) {
  if (scale < kTinyScale) {
    scale *= kLift;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) values[i] *= kLift;
  }
  const float reciprocal = reciprocal_of(scale);
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) values[i] = quotient(values[i], scale, reciprocal);
}

// Uniform in [0, 1): output `index` of SplitMix64, so the result does not depend on who computes it.
__device__ inline float uniform_random(uint64_t seed, int64_t index) {
  uint64_t z = seed + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return uint32_t(z >> 40) * 0x1p-24f;
}

// Under a searched scale, values may lie well past the largest code.
enum class Range { kFits, kMayClip };

// ORs the values' codes into `codes`, and overwrites the values. Under a NaN scale the codes are zero, which
// dequantizes to NaN.
template <typename Format>
__device__ void encode_nearest(float (&values)[kChunkValues], float scale, Range range,
                               ChunkCodes<Format>& codes) {
  if (isnan(scale)) return;
  divide(values, scale);
  if (range == Range::kMayClip) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) values[i] = clipped<Format>(values[i]);
  }
#pragma unroll
  for (int i = 0; i < kChunkValues; i += 2) codes.add_pair(i, Format::encode_pair(values[i], values[i + 1]));
}

template <typename Format>
struct Chunk {
  using Codes = ChunkCodes<Format>;

  int64_t row, column;
  int first = 0, count;  // the values outside these are zero
  float values[kChunkValues];

  // Reads from `column` up to `end_column`, or nothing past the last row.
  __device__ Chunk(const Quantization& args, const GroupLayout& layout, int64_t row, int64_t column,
                   int64_t end_column)
      : row(row), column(column) {
    count = row < layout.rows ? max(min(end_column - column, int64_t(kChunkValues)), int64_t(0)) : 0;
    const char* source = static_cast<const char*>(args.values) + first_index(layout) * size_of(args.dtype);
    if (count == kChunkValues && uintptr_t(source) % 16 == 0) {
      load_values(source, args.dtype, values);
      return;
    }
    // Shifting values in keeps this rare path a short loop with constant register indexes.
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) values[i] = 0;
#pragma unroll 1
    for (int next = count - 1; next >= 0; --next) {
#pragma unroll
      for (int i = kChunkValues - 1; i > 0; --i) values[i] = values[i - 1];
      values[0] = load_value(source, args.dtype, next);
    }
  }

  __device__ int64_t first_index(const GroupLayout& layout) const { return row * layout.columns + column; }

  __device__ float amax() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) result = max_or_nan(result, fabsf(values[i]));
    return result;
  }

  // As encode_nearest, for any format and rounding.
  __device__ void encode(const Quantization& args, const GroupLayout& layout, float scale, Range range,
                         Codes& codes) {
    if constexpr (!kHasZeroPoint<Format>) {
      if (!args.stochastic) return encode_nearest<Format>(values, scale, range, codes);
    }
    if (isnan(scale)) return;
    divide(values, step_of<Format>(scale));
    const auto code = [&](int i) {
      const auto random = [&] { return uniform_random(args.seed, first_index(layout) + i); };
      if constexpr (kHasZeroPoint<Format>) {
        const float below = floorf(values[i]);
        const float steps = args.stochastic ? below + (random() < values[i] - below) : rintf(values[i]);
        return i >= first && i < count ? Format::encode(steps, scale) : 0;  // a zero's code is not zero
      } else {
        return Format::encode_stochastic(values[i], random());
      }
    };
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) codes.add_pair(i, code(i) | code(i + 1) << Format::kPairShift);
  }

  // The whole warp calls this. Chunks of one block of codes must be in neighbouring lanes, in order.
  __device__ void store(const Quantization& args, const GroupLayout& layout, const Codes& codes) const {
    uint8_t* row_codes = args.codes + row * layout.row_bytes;
    if constexpr (Format::kBits < 8) {
      if (is_interleaved<Format>(layout.columns))
        return codes.store_interleaved(row_codes, uint64_t(column) / kRun, count > 0);
    }
    uint8_t* target = row_codes + uint64_t(column) / kChunkValues * Codes::kBytes;
    if constexpr (Format::kBits >= 8) {
      if (count == kChunkValues && uintptr_t(target) % Codes::kAlignment == 0) return codes.store(target);
    }
#pragma unroll
    for (int i = 0; i < Codes::kBytes; ++i) {
      if (i * 8 >= count * Format::kBits) return;
      target[i] = codes.byte(i);
    }
  }
};

}  // namespace narrowcast
