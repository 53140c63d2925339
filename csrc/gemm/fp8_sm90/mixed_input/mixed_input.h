// The GEMMs of FP6, FP4 and INT4 weights on Hopper's FP8 tensor cores (W6A8, W4A8). They are fast_gemm with
// other loops along K, and an op of their own so that FP8 weights do not wait for its build.
//
// K is whole blocks of codes, a group is a power of two from 32 up, and the tokens are
// interleaved, as by quantize_tokens.
#pragma once

#include <string>

#include "gemm/fp8_sm90/fp8_gemm.h"

namespace narrowcast {

// To split K, it needs kWorkspaceBytesOfBlock for each block, which need not be cleared. Otherwise none.
void mixed_input_gemm(const std::string& format, const Gemm&, const Fp8Tiling&, void* workspace, Stream);

template <typename Format>
void mixed_input_gemm(const Gemm&, const Fp8Tiling&, void* workspace, Stream);

// Chosen in ops/gemm/kernels/convert_matmul.py.
struct Chunking {
  Fp8Tiling tiling;
  int chunk_n;       // rows of every group, a multiple of 16
  int head_rows;     // that are converted before the GEMM starts: a positive multiple of 8
  int claimed_rows;  // that a warp then converts at a time: 1, 2, 4 or 8
};

// Takes the same operands, or NVFP4, and rounds in the same way. `buffer` holds a chunk, of which a row takes
// K bytes, rounded up to 128, and 7 more.
void convert_and_multiply(const std::string& format, const Gemm&, const Chunking&, uint8_t* buffer, Stream);

template <typename Format>
void convert_and_multiply(const Gemm&, const Chunking&, uint8_t* buffer, Stream);

}  // namespace narrowcast
