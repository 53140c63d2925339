// LoRA on grouped weights. A factor is [groups, rank, width], and the rank is at most kMaxRank. All matrices
// are row-major and 16-byte aligned, in bf16 or fp16, and all widths are multiples of 8.
#pragma once

#include "common/types.h"

namespace narrowcast {

constexpr int kMaxRank = 64;
constexpr int kRankStep = 8;  // a row of `inner` is padded to a multiple of this

struct LoraShape {
  DType dtype;
  Integers group_sizes;
  int groups, m, rank;
  ErrorFlags errors;
};

// For the rows of group g: inner = scaling x first[g]^T, and then y += inner second[g], unless `n` is zero.
// With the factors swapped, this is also the gradient of x.
struct LoraUpdate {
  const uint16_t *x, *first, *second;
  uint16_t *inner, *y;
  int k, n;  // the widths of x and y
  float scaling;
};

void lora_update(const LoraShape&, const LoraUpdate&, Stream);

// gradient[g] = inner^T wide, over the rows of group g; zero if it has none. It alone may have any dtype and
// any strides, so that it can be a parameter's gradient as it is.
struct LoraGradient {
  const uint16_t *inner, *wide;
  void* gradient;
  DType dtype;
  int64_t group_stride, rank_stride, column_stride;
  int width;
};

void lora_gradient(const LoraShape&, const LoraGradient&, Stream);

}  // namespace narrowcast
