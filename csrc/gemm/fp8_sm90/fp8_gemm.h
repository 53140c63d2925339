// The FP8 x FP8 (W8A8) GEMMs for Hopper. kernel.cuh describes the kernel.
#pragma once

#include "gemm/gemm.h"

namespace narrowcast {

// Chosen in ops/gemm/kernels/heuristics.py.
struct Fp8Tiling {
  int tile_m;        // the largest: a multiple of 32, up to 256, or 128 if ragged; 128 if promoting
  int consumers;     // 1 or 2 warpgroups, each with 64 of N; 2 if promoting
  int cluster_size;  // 1, or 2 blocks that share their tokens
  int blocks;
};

// Tokens and weights are E4M3. K is a multiple of 16, the output's width a multiple of 8, and the output is
// 16-byte aligned. kPromotes accumulates in fp32 after every 128 of K, and so allows scales that change along
// K: the tokens' every 128, and the weights' in blocks of 128 x 128. With a gated activation, it needs N in
// multiples of 128.
template <bool kPromotes>
void fp8_gemm(const Gemm&, const Fp8Tiling&, Stream);

// Each group has the same M, but a K of its own: the chunks of 128 from first_chunks[g] to first_chunks[g +
// 1], of which there is at least one. The tokens are [chunks, a group's M, 128] and the codes [chunks, N,
// 128].
void ragged_fp8_gemm(const Gemm&, const Fp8Tiling&, const int32_t* first_chunks, Stream);

}  // namespace narrowcast
