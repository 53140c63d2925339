// SiLU, GELU and GPT-OSS's gate are all g x sigmoid(an odd polynomial of g) x (up + shift), after a clamp. So
// one formula without branches serves them, and ops/gates.py has the coefficients.
#pragma once

#include "common/gemm.h"

namespace narrowcast {

struct GateTerms {
  float g, up;  // clamped
  float square, sigmoid;

  __device__ GateTerms(const Gate& gate, float given_g, float given_up) : g(given_g), up(given_up) {
    // Unlike fminf, these keep a NaN.
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(g) : "f"(gate.limit));
    asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(gate.limit), "f"(-gate.limit));
    // From 7 on the sigmoid of a GELU is saturated, and its polynomial would turn back.
    square = fminf(g * g, 49);
    sigmoid = g * fmaf(square, fmaf(square, gate.quintic, gate.cubic), gate.linear);
    // The coefficients include the factor -log2(e).
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  }
};

__device__ inline float apply_gate(const Gate& gate, float g, float up) {
  const GateTerms terms(gate, g, up);
  return terms.g * terms.sigmoid * (terms.up + gate.shift);
}

// By `g` and by `up`.
__device__ inline float2 slopes_of_gate(const Gate& gate, float g, float up) {
  const auto [clamped_g, clamped_up, square, sigmoid] = GateTerms(gate, g, up);
  constexpr float kLn2 = 0.69314718f;
  const float steepness = -kLn2 * fmaf(square, fmaf(square, 5 * gate.quintic, 3 * gate.cubic), gate.linear);
  const float of_activation = sigmoid * fmaf(clamped_g * steepness, 1 - sigmoid, 1);
  return {g > gate.limit ? 0 : of_activation * (clamped_up + gate.shift),
          fabsf(up) > gate.limit ? 0 : clamped_g * sigmoid};
}

}  // namespace narrowcast
