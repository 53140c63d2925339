#pragma once

#include <string>

#include "widening_gemm/problem.h"

namespace narrowcast {

// Chosen in ops/widening_mma.py.
struct MmaTiling {
  int tokens;  // 8, 16, 32 or 64, by 32, 32, 64 or 128 features
  int warps;   // 8, or 4 with 8 tokens
};

void widening_mma(const std::string& format, const WideningGemm&, const MmaTiling&, Stream);

}  // namespace narrowcast
