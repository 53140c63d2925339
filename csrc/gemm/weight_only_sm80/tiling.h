// The weight-only GEMM from sm_80 on. kernel.cu describes the kernel.
#pragma once

#include "gemm/weight_only.h"

namespace narrowcast {

// Chosen in ops/gemm/kernels/heuristics.py.
struct MmaTiling {
  int tile_m;  // 8, 16, 32 or 64, with 32, 32, 64 or 128 of N
  int warps;   // 8, or 4 if tile_m is 8
};

}  // namespace narrowcast
