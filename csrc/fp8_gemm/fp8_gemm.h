#pragma once

#include "common/gemm.h"

namespace narrowcast {

// Chosen in ops/fp8_gemm.py.
struct Fp8Tiling {
  int tokens;        // the most in one tile: a multiple of 32, up to 256, or 128 if ragged; 128 if promoting
  int consumers;     // 1 or 2 warpgroups, and 64 features for each; 2 if promoting
  int cluster_size;  // 1, or 2 blocks that share their tokens
  int blocks;
};

// Tokens and weights are E4M3. The depth is a multiple of 16, the outputs of 8, and the output is 16-byte
// aligned. kPromotes adds up every 128 of the depth in fp32, and so allows scales that change along it:
// the tokens' every 128, and the weights' in blocks of 128 x 128. Its gate needs features in multiples of
// 128.
template <bool kPromotes>
void fp8_gemm(const Gemm&, const Fp8Tiling&, Stream);

// Each group has the same number of rows, but a depth of its own: the chunks of 128 from first_chunks[g] to
// first_chunks[g + 1], of which there is one at least. The tokens are [chunks, a group's rows, 128] and the
// codes [chunks, features, 128].
void ragged_fp8_gemm(const Gemm&, const Fp8Tiling&, const int32_t* first_chunks, Stream);

}  // namespace narrowcast
