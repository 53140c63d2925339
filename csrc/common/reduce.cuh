// Maxima that keep a NaN, within a thread and across lanes.
#pragma once

#include "common/launch.cuh"

namespace narrowcast {

// Unlike fmaxf, keeps a NaN.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The maximum over each aligned team of `lanes`, a power of two.
__device__ inline float team_max(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value = max_or_nan(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

}  // namespace narrowcast
