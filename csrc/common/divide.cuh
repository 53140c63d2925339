// Correctly rounded division by a scale, in three multiply-adds (Markstein).
#pragma once

namespace narrowcast {

// Below this scale the remainders could underflow, so both numbers are first multiplied by kLift.
constexpr float kTinyScale = 0x1p-60f, kLift = 0x1p64f;

// Within one unit in the last place.
__device__ inline float approximate_reciprocal(float scale) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(scale));
  return scale;
}

// What `1 / scale` compiles to, less its test for numbers outside [2^-126, 2^126), where no scale lies.
__device__ inline float reciprocal_of(float scale) {
  const float estimate = approximate_reciprocal(scale);
  return fmaf(estimate, -fmaf(estimate, scale, -1), estimate);
}

__device__ inline float quotient(float value, float scale, float reciprocal) {
  const float estimate = value * reciprocal;
  return fmaf(fmaf(estimate, scale, -value), -reciprocal, estimate);
}

}  // namespace narrowcast
