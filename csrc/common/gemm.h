// What every GEMM kernel is given.
#pragma once

#include "common/types.h"

namespace narrowcast {

// Where the scale of a weight is, in 4-byte words. A stride of zero shares scales.
struct ScaleLayout {
  int64_t group_stride;
  int row_stride;
  int log_rows, log_columns;  // of the block that shares a word, which is at least 32 wide
  int half_columns;           // if a word holds two bf16 scales, those of each; otherwise zero

  NC_ANYWHERE int64_t of_row(int group, int row) const {
    return group * group_stride + int64_t(row >> log_rows) * row_stride;
  }
};

// Makes one output of a pair of features. The formula is in gate.cuh.
struct Gate {
  int partner;  // how many rows after a gate's weights its partner's are; zero for no gate
  float limit, shift, linear, cubic, quintic;

  // Kernels number the features pair by pair, whatever order they are stored in.
  NC_ANYWHERE int row_of(int feature) const {
    return partner > 1 ? (feature >> 1) + (feature & 1) * partner : feature;
  }
};

// Unsorted rows, for widening_mma: row r is token r / top_k, by group ids[r].
struct Slots {
  Integers ids;
  int top_k;
};

// output[r] = gate(tokens[r] x (the weights of group g)^T + bias[g]), for the rows r of group g; rows in no
// group are zero. All matrices are row-major, and tokens and codes are 16-byte aligned.
struct Gemm {
  const void* tokens;         // [rows, depth], in `dtype` or E4M3
  const float* token_scales;  // [scales_per_token, rows], for E4M3 tokens
  int scales_per_token;       // 1, or one for every 128 values
  const uint8_t* codes;       // [groups, features, depth], packed
  const float* scales;
  const void* bias;      // [groups, features], or null
  void* output;          // [rows, outputs()]
  DType dtype;           // of bias and output: bf16 or fp16
  Integers group_sizes;  // without data: slots, or else one group of all the rows
  Slots slots;
  int groups, rows, features, depth;
  ScaleLayout scale_layout;
  Gate gate;  // needs features in multiples of 16
  FaultFlags faults;

  NC_ANYWHERE int outputs() const { return gate.partner ? features / 2 : features; }

  NC_ANYWHERE const float* scales_of(int group, int feature) const {
    return scales + scale_layout.of_row(group, gate.row_of(feature));
  }

  NC_ANYWHERE const uint16_t* bias_of(int group, int feature) const {
    return static_cast<const uint16_t*>(bias) + int64_t(group) * features + gate.row_of(feature);
  }
};

}  // namespace narrowcast
