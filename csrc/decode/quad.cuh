// Four adjacent values, as floats.
#pragma once

#include "common/dtype.cuh"

namespace narrowcast {

using Quad = Vector<float, 4>;

__device__ inline Quad unpack_quad(DType dtype, uint2 pairs) {
  const float2 low = unpack_pair(dtype, pairs.x), high = unpack_pair(dtype, pairs.y);
  return {low.x, low.y, high.x, high.y};
}

// Those from `first` on, which is a multiple of 4.
__device__ inline Quad load_quad(const void* values, DType dtype, int64_t first) {
  if (dtype == DType::kFloat32) return static_cast<const Quad*>(values)[first / 4];
  return unpack_quad(dtype, static_cast<const uint2*>(values)[first / 4]);
}

// In 16 bits.
__device__ inline void store_quad(void* values, DType dtype, int64_t first, const Quad& quad) {
  static_cast<uint2*>(values)[first / 4] = {pack_pair(dtype, quad.at[0], quad.at[1]),
                                            pack_pair(dtype, quad.at[2], quad.at[3])};
}

__device__ inline float dot(const Quad& a, const Quad& b) {
  return a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
}

}  // namespace narrowcast
