#pragma once

#include "common/types.h"

namespace narrowcast {

// Where the scale of a weight is. A stride of zero shares scales.
struct ScaleLayout {
  int64_t group_stride;
  int row_stride;
  int log_rows, log_columns;  // of the block that shares a scale, which is at least a run wide

#ifdef __CUDACC__
  __device__ int64_t of_row(int group, int feature) const {
    return group * group_stride + int64_t(feature >> log_rows) * row_stride;
  }
#endif
};

// output[r] = tokens[r] x (the weights of group g)^T + bias, for the rows r of group g; rows past the last
// group are zero. All matrices are row-major, and tokens and codes are 16-byte aligned.
struct WideningGemm {
  const void* tokens;    // [rows, depth]; depth is whole blocks of codes
  const uint8_t* codes;  // [groups, features, depth], packed
  const float* scales;
  const void* bias;      // [features], or null
  void* output;          // [rows, features]
  DType dtype;           // of tokens, bias and output: bf16 or fp16
  Integers group_sizes;  // without data: one group of all the rows
  int groups, rows, features, depth;
  ScaleLayout scale_layout;
  FaultFlags faults;
};

}  // namespace narrowcast
