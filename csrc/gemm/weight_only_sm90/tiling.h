// The weight-only GEMM for Hopper. kernel.cu describes the kernel.
#pragma once

#include "gemm/weight_only.h"

namespace narrowcast {

constexpr int kMaxConsumers = 4, kMaxSplits = 16, kMaxGemms = 4;

// Chosen in ops/gemm/kernels/heuristics.py.
struct WgmmaTiling {
  int tile_m;       // the largest: a multiple of 16, up to 128
  int consumers;    // warpgroups, each with 64 of N
  int max_splits;   // of a tile's K: at most its steps
  int blocks;       // at most one to a multiprocessor
  void* workspace;  // for split-K: a block has 2 KB, and 256 bytes more per consumer and token
};

}  // namespace narrowcast
