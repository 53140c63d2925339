#pragma once

#include <string>

#include "common/gemm.h"

namespace narrowcast {

// Chosen in ops/widening_mma.py.
struct MmaTiling {
  int tokens;  // 8, 16, 32 or 64, by 32, 32, 64 or 128 features
  int warps;   // 8, or 4 with 8 tokens
};

// The kind of tiling picks the kernel. The tokens are in 16 bits, and the depth is whole blocks of codes.
template <typename Tiling>
void widening_gemm(const std::string& format, const Gemm&, const Tiling&, Stream);

}  // namespace narrowcast
