// The 16 values of a row that one thread quantizes. The kernels differ only in how they find the scale.
// The arithmetic equals ops/reference.py's bit for bit.
#pragma once

#include "common/dtype.cuh"
#include "common/formats.cuh"
#include "quantizer/layout.cuh"

namespace narrowcast {

constexpr int kChunkValues = 16;

// Unlike fmaxf, keeps a NaN.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Over aligned teams of `lanes`, a power of two.
__device__ inline float team_max(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value = max_or_nan(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// The clamps keep the scale's reciprocal, and its product with the largest code, finite.
template <typename Format>
__device__ float scale_for(float largest) {
  return isfinite(largest) ? fmaxf(fminf(largest, 0x1.ffffp127f) / Format::kLargest, 0x1p-126f) : NAN;
}

// values /= scale, correctly rounded, in three multiply-adds each (Markstein).
__device__ inline void divide(float (&values)[kChunkValues], float scale) {
  if (scale < 0x1p-60f) {  // the remainders could underflow
    scale *= 0x1p64f;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) values[i] *= 0x1p64f;
  }
  const float reciprocal = 1 / scale;
#pragma unroll
  for (int i = 0; i < kChunkValues; ++i) {
    const float estimate = values[i] * reciprocal;
    values[i] = fmaf(fmaf(estimate, scale, -values[i]), -reciprocal, estimate);
  }
}

// Uniform in [0, 1): output `index` of SplitMix64, so the result does not depend on who computes it.
__device__ inline float chance(uint64_t seed, int64_t index) {
  uint64_t z = seed + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return uint32_t(z >> 40) * 0x1p-24f;
}

template <typename Format>
struct Chunk {
  using Codes = PackedCodes<Format, kChunkValues>;

  int64_t row, column;
  int count;  // the values past it are zero
  float values[kChunkValues];

  // Reads from `column` up to `end_column`, or nothing past the last row.
  __device__ Chunk(const Quantization& job, const Layout& layout, int64_t row, int64_t column,
                   int64_t end_column)
      : row(row), column(column) {
    count = row < layout.rows ? max(min(end_column - column, int64_t(kChunkValues)), int64_t(0)) : 0;
    const char* source = static_cast<const char*>(job.values) + first_index(layout) * size_of(job.dtype);
    if (count == kChunkValues && uintptr_t(source) % 16 == 0) {
      load_values(source, job.dtype, values);
      return;
    }
    // Shifting values in keeps this rare path a short loop with constant register indexes.
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) values[i] = 0;
#pragma unroll 1
    for (int next = count - 1; next >= 0; --next) {
#pragma unroll
      for (int i = kChunkValues - 1; i > 0; --i) values[i] = values[i - 1];
      values[0] = load_value(source, job.dtype, next);
    }
  }

  __device__ int64_t first_index(const Layout& layout) const { return row * layout.columns + column; }

  __device__ float largest() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) result = max_or_nan(result, fabsf(values[i]));
    return result;
  }

  // Uses up the values, and ORs their codes into `codes`. Under a NaN scale they are zero, which decodes to
  // NaN.
  __device__ void encode(const Quantization& job, const Layout& layout, float scale, Codes& codes) {
    if (!job.stochastic) return encode_nearest(scale, codes);
    if (isnan(scale)) return;
    divide(values, scale);
    const auto code = [&](int i) {
      return Format::encode_stochastic(values[i], chance(job.seed, first_index(layout) + i));
    };
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) codes.add_pair(i, code(i) | code(i + 1) << Format::kBits);
  }

  __device__ void encode_nearest(float scale, Codes& codes) {
    if (isnan(scale)) return;
    divide(values, scale);
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) {
      codes.add_pair(i, Format::encode_pair(values[i], values[i + 1]));
    }
  }

  __device__ void store(const Quantization& job, const Layout& layout, const Codes& codes) const {
    uint8_t* target = job.codes + row * layout.row_bytes + uint64_t(column) / kChunkValues * Codes::kBytes;
    if (count == kChunkValues && uintptr_t(target) % Codes::kAlignment == 0) return codes.store(target);
#pragma unroll
    for (int i = 0; i < Codes::kBytes; ++i) {
      if (i * 8 >= count * Format::kBits) return;
      target[i] = codes.byte(i);
    }
  }
};

}  // namespace narrowcast
