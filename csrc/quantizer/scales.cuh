// A group's usual scale, and scales on their way to and from memory.
#pragma once

#include "common/dtype.cuh"
#include "quantizer/layout.cuh"

namespace narrowcast {

// The clamps keep the scale's reciprocal, and its product with the largest code, finite.
template <typename Format>
__device__ float scale_for(const Quantization& job, float largest) {
  if (!isfinite(largest)) return NAN;
  const float scale = fmaxf(fminf(largest, job.peak_limit) / Format::kLargest, 0x1p-126f);
  return kMayHaveBf16Scales<Format> && job.rounds_scales ? up_to_bf16(scale) : scale;
}

template <typename Format>
__device__ bool has_bf16_scales(const Quantization& job) {
  return kMayHaveBf16Scales<Format> && job.scales_dtype == DType::kBFloat16;
}

template <typename Format>
__device__ float load_scale(const Quantization& job, int64_t i) {
  if (has_bf16_scales<Format>(job))
    return __uint_as_float(uint32_t(static_cast<uint16_t*>(job.scales)[i]) << 16);
  return static_cast<float*>(job.scales)[i];
}

// The stored type holds `scale` exactly.
template <typename Format>
__device__ void store_scale(const Quantization& job, int64_t i, float scale) {
  if (has_bf16_scales<Format>(job)) {
    static_cast<uint16_t*>(job.scales)[i] = __float_as_uint(scale) >> 16;
  } else {
    static_cast<float*>(job.scales)[i] = scale;
  }
}

}  // namespace narrowcast
