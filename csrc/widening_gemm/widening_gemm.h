#pragma once

#include <string>

#include "widening_gemm/problem.h"

namespace narrowcast {

// Chosen in ops/widening_mma.py.
struct MmaTiling {
  int features;  // 16 or 32
  int tokens;    // 8 or 16
  int warps;     // up to 8
};

void widening_mma(const std::string& format, const WideningGemm&, const MmaTiling&, Stream);

}  // namespace narrowcast
