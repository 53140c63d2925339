// Gated activations and their gradients. SwiGLU, GeGLU and GPT-OSS's variant are all gate x sigmoid(an odd
// polynomial of gate) x (up + shift), after a clamp. One formula without branches serves them all, so a new
// one adds no kernel. ops/gemm/activations.py has the coefficients.
#pragma once

#include "common/gated_activation.h"

namespace narrowcast {

struct ActivationTerms {
  float gate, up;  // clamped
  float square, sigmoid;

  __device__ ActivationTerms(const GatedActivation& activation, float given_gate, float given_up)
      : gate(given_gate), up(given_up) {
    // Unlike fminf, these keep a NaN.
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(activation.limit));
    asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;"
        : "+f"(up)
        : "f"(activation.limit), "f"(-activation.limit));
    // From 7 on the sigmoid of a GELU is saturated, and its polynomial would turn back.
    square = fminf(gate * gate, 49);
    sigmoid = gate * fmaf(square, fmaf(square, activation.quintic, activation.cubic), activation.linear);
    // The coefficients include the factor -log2(e).
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  }
};

__device__ inline float activate(const GatedActivation& activation, float gate, float up) {
  const ActivationTerms terms(activation, gate, up);
  return terms.gate * terms.sigmoid * (terms.up + activation.shift);
}

// The derivatives by `gate` and by `up`.
__device__ inline float2 activation_derivatives(const GatedActivation& activation, float gate, float up) {
  const auto [clamped_gate, clamped_up, square, sigmoid] = ActivationTerms(activation, gate, up);
  constexpr float kLn2 = 0.69314718f;
  const float steepness =
      -kLn2 * fmaf(square, fmaf(square, 5 * activation.quintic, 3 * activation.cubic), activation.linear);
  const float slope = sigmoid * fmaf(clamped_gate * steepness, 1 - sigmoid, 1);
  return {gate > activation.limit ? 0 : slope * (clamped_up + activation.shift),
          fabsf(up) > activation.limit ? 0 : clamped_gate * sigmoid};
}

}  // namespace narrowcast
