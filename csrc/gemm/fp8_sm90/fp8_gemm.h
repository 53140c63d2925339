// The GEMMs on Hopper's FP8 tensor cores (W8A8). kernel.cuh describes the kernel.
//
// Tokens are E4M3. K is a multiple of 16, the output's width a multiple of 8, and the output is 16-byte
// aligned.
#pragma once

#include <string>
#include <tuple>

#include "gemm/gemm.h"

namespace narrowcast {

// Chosen in ops/gemm/kernels/heuristics.py.
struct Fp8Tiling {
  int tile_m;     // the largest: a multiple of 32, up to 256, or 128 if ragged; 64 x consumers if promoting
  int consumers;  // 1 or 2 warpgroups, each with 64 of N; if promoting up to 3, each with 64 of M
  int cluster_size;  // 1, or 2 blocks that share their tokens
  int blocks;
  int max_splits;  // if mixed-input: of K in a dense GEMM's last wave, for a tile_m that 64 divides
  bool is_wide;    // if promoting: whether a tile has 256 of N and not 128. It then has up to 2 consumers
  // If mixed-input, dense and with a block for each tile: whether two consumers take the same 64 of N, and
  // half of each step. tile_m is then a multiple of 64.
  bool splits_steps;
};

using Fp8TilingFields = std::tuple<int, int, int, int, int, bool, bool>;

constexpr int kMaxKSplits = 4, kWorkspaceBytesOfBlock = 130 * 1024;

// The sums stay in the tensor cores. A token has one scale, and so does a row of the E4M3 weights.
void fast_gemm(const Gemm&, const Fp8Tiling&, Stream);

// Accumulates in fp32 after every 128 of K, and so allows scales that change along K:
// the tokens' every 128, and the weights' in blocks of 128 x 128. With a gated activation, it needs N in
// multiples of 128.
void promoting_gemm(const Gemm&, const Fp8Tiling&, Stream);

// Each group has the same M, but a K of its own: the chunks of 128 from first_chunks[g] up to the next
// group's, of which there is at least one. The tokens are [chunks, a group's M, 128] and the E4M3 codes
// [chunks, N, 128].
void ragged_gemm(const Gemm&, const Fp8Tiling&, const int32_t* first_chunks, Stream);

}  // namespace narrowcast
