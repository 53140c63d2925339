// The arguments of every GEMM kernel: M tokens of K values, times weights [N, K].
#pragma once

#include "common/gated_activation.h"
#include "common/scale_layout.h"

namespace narrowcast {

// Routing without a sort, for weight_only_sm80: row r is token r / top_k times the weights of group ids[r].
struct Slots {
  Integers ids;
  int top_k;
};

// output[r] = activation(tokens[r] x (the weights of group g)^T + bias[g]), for the rows r of group g; rows
// in no group are zero. All matrices are row-major, and tokens and codes are 16-byte aligned.
struct Gemm {
  const void* tokens;         // [M, K], in `dtype` or E4M3
  const float* token_scales;  // [M, scales_per_token], for E4M3 tokens
  int scales_per_token;       // 1, or one for every 128 values
  const uint8_t* codes;       // [groups, N, K], packed
  const float* scales;
  const void* bias;      // [groups, N], or null
  void* output;          // [M, output_n()]
  DType dtype;           // of bias and output: bf16 or fp16
  Integers group_sizes;  // without data: slots, or else one group of all the rows
  Slots slots;
  int groups, m, n, k;
  ScaleLayout scale_layout;
  GatedActivation activation;  // needs N in multiples of 16
  ErrorFlags errors;
  // On Hopper, in some kernels: start while the kernel before this one still writes the tokens.
  bool starts_early;

  NC_ANYWHERE bool gated() const { return activation.up_offset; }
  NC_ANYWHERE int output_n() const { return gated() ? n / 2 : n; }

  NC_ANYWHERE const float* scales_of(int group, int channel) const {
    return scales + scale_layout.row_offset(group, activation.row_of(channel));
  }

  NC_ANYWHERE const uint16_t* bias_of(int group, int channel) const {
    return static_cast<const uint16_t*>(bias) + int64_t(group) * n + activation.row_of(channel);
  }
};

}  // namespace narrowcast
