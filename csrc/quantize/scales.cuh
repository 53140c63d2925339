// Computing a group's scale from its amax, and loading and storing scales.
#pragma once

#include "common/dtype.cuh"
#include "quantize/layout.cuh"

namespace narrowcast {

// The clamps keep the scale's reciprocal, and its product with the largest code, finite.
template <typename Format>
__device__ float scale_for(const Quantization& args, float amax) {
  if (!isfinite(amax)) return NAN;
  const float scale = fmaxf(fminf(amax, args.amax_limit) / Format::kLargest, 0x1p-126f);
  return kMayHaveBf16Scales<Format> && args.rounds_scales ? up_to_bf16(scale) : scale;
}

template <typename Format>
__device__ bool has_bf16_scales(const Quantization& args) {
  return kMayHaveBf16Scales<Format> && args.scales_dtype == DType::kBFloat16;
}

template <typename Format>
__device__ float load_scale(const Quantization& args, int64_t i) {
  if (has_bf16_scales<Format>(args))
    return __uint_as_float(uint32_t(static_cast<uint16_t*>(args.scales)[i]) << 16);
  return static_cast<float*>(args.scales)[i];
}

// The stored type holds `scale` exactly.
template <typename Format>
__device__ void store_scale(const Quantization& args, int64_t i, float scale) {
  if (has_bf16_scales<Format>(args)) {
    static_cast<uint16_t*>(args.scales)[i] = __float_as_uint(scale) >> 16;
  } else {
    static_cast<float*>(args.scales)[i] = scale;
  }
}

}  // namespace narrowcast
