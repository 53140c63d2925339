// The GEMM of FP6, FP4 and INT4 weights on Hopper's FP8 tensor cores (W6A8, W4A8). It is fast_gemm with
// another loop along K, and an op of its own so that FP8 weights do not wait for its build.
//
// K is whole blocks of codes, a group is a power of two from 32 up, and the tokens are as
// quantize_interleaved writes them.
#pragma once

#include <string>

#include "gemm/fp8_sm90/fp8_gemm.h"

namespace narrowcast {

// To split K, it needs kWorkspaceBytesOfBlock for each block, which need not be cleared. Otherwise none.
// Only a GEMM without groups may start early.
void mixed_input_gemm(const std::string& format, const Gemm&, const Fp8Tiling&, void* workspace, Stream);

template <typename Format>
void mixed_input_gemm(const Gemm&, const Fp8Tiling&, void* workspace, Stream);

}  // namespace narrowcast
