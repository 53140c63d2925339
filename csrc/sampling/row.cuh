// Reading a row of logits. A warp takes a chunk, and a lane 16 neighbouring tokens of it, whatever the row's
// alignment and the batch. So float sums over a chunk always have the same order.
#pragma once

#include <cmath>

#include "common/dtype.cuh"
#include "common/launch.cuh"
#include "sampling/sampling.h"

namespace narrowcast {

constexpr int kLaneTokens = kChunkTokens / kWarpSize;

// A token's probability relative to one whose logit is `max`.
__device__ inline float weight_of(float logit, float max, float scale) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"((logit - max) * scale));
  return weight;
}

template <typename T>
__device__ T sum_over_lanes(T value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

template <typename T>
struct Row {
  const T* logits;
  const bool* is_banned;  // or null
  int size;

  __device__ Row(const SamplingProblem& problem, int row)
      : logits(static_cast<const T*>(problem.logits.data) + row * problem.logits.stride),
        is_banned(problem.states[row].count < problem.states[row].min_count ? problem.is_eos : nullptr),
        size(problem.logits.vocabulary) {}

  __device__ int chunks() const { return ceil_div(size, kChunkTokens); }

  // A token that is banned, or past the end, has -inf.
  __device__ float operator[](int token) const {
    if (token >= size) return -INFINITY;
    const float logit = float(logits[token]);
    return is_banned && is_banned[token] ? -INFINITY : logit;
  }

  __device__ void load(int first, float (&values)[kLaneTokens]) const {
    if (first + kLaneTokens <= size && uintptr_t(logits) % 16 == 0) {
      const auto given = *reinterpret_cast<const Vector<T, kLaneTokens>*>(logits + first);
      const uint4 bans = is_banned ? *reinterpret_cast<const uint4*>(is_banned + first) : uint4{};
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) values[i] = float(given.at[i]);
      if (!(bans.x | bans.y | bans.z | bans.w)) return;
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) values[i] = (*this)[first + i];
  }
};

}  // namespace narrowcast
