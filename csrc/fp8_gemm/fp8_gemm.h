#pragma once

#include "common/types.h"

namespace narrowcast {

// output[r] = (tokens[r] x weights[g]^T) * token_scales[r] * weight_scales[g] + bias[g], for the rows r of
// group g; rows past the last group are zero. All matrices are row-major and 16-byte aligned.
struct Fp8Gemm {
  const uint8_t* tokens;       // [rows, depth], E4M3; depth is a multiple of 16
  const float* token_scales;   // [rows]
  const uint8_t* weights;      // [groups, features, depth], E4M3
  const float* weight_scales;  // [groups, features]
  const void* bias;            // [groups, features] in the output's type, or null
  void* output;                // [rows, features]; features is a multiple of 8
  DType dtype;                 // of the output: bf16 or fp16
  Integers group_sizes;        // without data: one group of all the rows
  int groups, rows, features, depth;
  FaultFlags faults;
};

// Chosen in ops/fp8_gemm.py.
struct Tiling {
  int tokens;        // the most in one tile: a multiple of 32, up to 256
  int cluster_size;  // 1, or 2 blocks that share their tokens
  int blocks;
};

void fp8_gemm(const Fp8Gemm&, const Tiling&, Stream);

}  // namespace narrowcast
