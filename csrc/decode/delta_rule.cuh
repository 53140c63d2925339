// What a Gated DeltaNet's decode step and its prefill compute alike.
#pragma once

#include "decode/block_sum.cuh"
#include "decode/decode.h"
#include "decode/quad.cuh"

namespace narrowcast {

constexpr int kMaxConvWidth = 4;

// This lane's four of the `size` values from `first` on, or zeros.
__device__ inline Quad lanes_quad(const void* values, DType dtype, int64_t first, int size) {
  return lane_id() * 4 < size ? load_quad(values, dtype, first + lane_id() * 4) : Quad{};
}

__device__ inline float warp_dot(const Quad& a, const Quad& b) { return sum_of_lanes(dot(a, b)); }

// 1 / length
__device__ inline float unit_of(const Quad& quad) { return rsqrtf(warp_dot(quad, quad) + 1e-6f); }

// Where a head's query, key and value start in a token's row of `qkv`.
struct HeadColumns {
  int query, key, value, stride;

  __device__ HeadColumns(const DeltaRule& args, int head) {
    const int keys = args.key_heads * args.key_size;
    query = head / (args.value_heads / args.key_heads) * args.key_size, key = keys + query;
    value = 2 * keys + head * args.value_size, stride = 2 * keys + args.value_heads * args.value_size;
  }
};

// How much of its state a head keeps at a token, and how much of the token it takes.
struct HeadGates {
  int head;
  float rate, dt_bias;

  __device__ HeadGates(const DeltaRule& args, int head)
      : head(head),
        rate(expf(load_value(args.log_decay, args.log_decay_dtype, head))),
        dt_bias(load_value(args.dt_bias, args.dt_bias_dtype, head)) {}

  __device__ float decay(const DeltaRule& args, int token) const {
    const float dt = load_value(args.a.values, args.dtype, token * args.a.stride + head) + dt_bias;
    return expf(-rate * (dt > 20 ? dt : log1pf(expf(dt))));
  }

  __device__ float beta(const DeltaRule& args, int token) const {
    return sigmoid(load_value(args.b.values, args.dtype, token * args.b.stride + head));
  }
};

// A warp stores a head's output, normed and gated. `instance` counts the heads of all tokens.
__device__ inline void store_gated(const DeltaRule& args, int64_t instance, Quad output, const Quad& z,
                                   const Quad& norm_weights) {
  const float factor = rsqrtf(warp_dot(output, output) / args.value_size + args.norm.epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    output.at[i] *= factor * (norm_weights.at[i] + args.norm.offset) * z.at[i] * sigmoid(z.at[i]);
  if (lane_id() * 4 < args.value_size)
    store_quad(args.output, args.dtype, instance * args.value_size + lane_id() * 4, output);
}

}  // namespace narrowcast
