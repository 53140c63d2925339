// Quantizing and dequantizing, in every format and under any grouping of the scales.
#pragma once

#include <string>

#include "common/types.h"

namespace narrowcast {

// A stack of row-major matrices, each cut into groups that share a scale. Groups at an edge may be short.
// A row of codes starts on a whole byte.
struct Grouping {
  int64_t rows;  // of the whole stack
  int64_t columns;
  int64_t matrix_rows;
  int64_t group_rows;
  int64_t group_columns;
};

struct Quantization {
  const void* values;
  DType dtype;
  uint8_t* codes;
  void* scales;
  DType scales_dtype;  // this and the next two come from Format in ops/quant/formats.py
  bool rounds_scales;
  float amax_limit;
  bool stochastic;
  uint64_t seed;
};

struct Dequantization {
  const uint8_t* codes;
  const void* scales;
  DType scales_dtype;
  int64_t scales_pitch;  // the length of a row of `scales`
  void* values;
  DType dtype;
};

// The tensor is `slices` equal runs of rows. The output is the `count` of them that `indexes` names.
struct Selection {
  Integers indexes;  // without data: every slice, in order
  int64_t count;
  int64_t slices;
  ErrorFlags errors;
};

// Candidate i of a search is the usual scale x 2^(first + i x step).
struct SearchRange {
  float first, step;
};

// For the float formats, in one pass. Each takes the groupings that suit it and returns false for the others.
bool quantize_short_groups(const std::string& format, const Grouping&, const Quantization&, Stream);
bool quantize_long_groups(const std::string& format, const Grouping&, const Quantization&, Stream);

// A GEMM's tokens, from bf16 or fp16 to E4M3 with a scale each. Their length is a multiple of 16, and they
// are 16-byte aligned. Interleaved is the order that the mixed-input GEMM reads: a token is padded with zeros
// to blocks of 128, and a block's axes [a 4, b 2, c 2, d 4, e 2] are stored as [d, c, a, e, b].
constexpr int kInterleave = 128, kMaxTokenValues = 65536;
void quantize_tokens(int tokens, int length, bool interleaved, const Quantization&, Stream);

// For any grouping, in passes: write the scales, perhaps improve them (along rows only), then write the
// codes.
void find_float_scales(const std::string& format, const Grouping&, const Quantization&, Stream);
void find_int4_scales(const Grouping&, const Quantization&, Stream);
void search_scales(const std::string& format, const Grouping&, const Quantization&, SearchRange, Stream);
void quantize_under_scales(const std::string& format, const Grouping&, const Quantization&, Stream);

void dequantize(const std::string& format, const Grouping&, const Dequantization&, const Selection&, Stream);

}  // namespace narrowcast
