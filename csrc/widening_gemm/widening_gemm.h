#pragma once

#include <string>

#include "common/types.h"

namespace narrowcast {

// output[r] = tokens[r] x (codes[g] * scales[g])^T + bias, for the rows r of group g; rows past the last
// group are zero. All matrices are row-major, and tokens and codes are 16-byte aligned.
struct WideningGemm {
  const void* tokens;    // [rows, depth]; depth is a multiple of 32
  const uint8_t* codes;  // [groups, features, depth], packed
  const float* scales;   // [groups, features, ceil(depth / scale_columns)]
  const void* bias;      // [features], or null
  void* output;          // [rows, features]
  DType dtype;           // of tokens, bias and output: bf16 or fp16
  Integers group_sizes;  // without data: one group of all the rows
  int groups, rows, features, depth;
  int scale_columns;  // a multiple of 32
  FaultFlags faults;
};

// Chosen in ops/widening_gemm.py.
struct WideningTiling {
  int features;  // 16 or 32
  int tokens;    // 8 or 16
  int warps;     // up to 16
};

void widening_gemm(const std::string& format, const WideningGemm&, const WideningTiling&, Stream);

}  // namespace narrowcast
