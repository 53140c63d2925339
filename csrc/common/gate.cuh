// SiLU, GELU and GPT-OSS's gate are all g x sigmoid(an odd polynomial of g) x (up + shift), after a clamp. So
// one formula without branches serves them, and ops/gates.py has the coefficients.
#pragma once

#include "common/gemm.h"

namespace narrowcast {

__device__ inline float apply_gate(const Gate& gate, float g, float up) {
  // Unlike fminf, these keep a NaN.
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(g) : "f"(gate.limit));
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(gate.limit), "f"(-gate.limit));
  // From 7 on the sigmoid of a GELU is saturated, and its polynomial would turn back.
  const float square = fminf(g * g, 49);
  float sigmoid = g * fmaf(square, fmaf(square, gate.quintic, gate.cubic), gate.linear);
  // The coefficients include the factor -log2(e).
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return g * sigmoid * (up + gate.shift);
}

}  // namespace narrowcast
