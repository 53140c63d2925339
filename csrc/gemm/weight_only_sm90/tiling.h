// The weight-only GEMM for Hopper. kernel.cu describes the kernel.
#pragma once

#include "gemm/weight_only.h"

namespace narrowcast {

constexpr int kMaxConsumers = 4, kMaxSplits = 16, kMaxGemms = 4;

// What a fused decoder layer may ask of a launch with small tiles.
struct Fusion {
  bool awaits_sizes;  // of the groups, which the kernel before writes. No weights are then loaded early.
  const void*
      residual;  // or null. The output of one GEMM without an activation becomes residual + scale x it.
  float scale;
};

// Chosen in ops/gemm/kernels/heuristics.py.
struct WgmmaTiling {
  int tile_m;       // the largest: a multiple of 16, up to 128
  int consumers;    // warpgroups, each with 64 of N
  int max_splits;   // of a tile's K: at most its steps
  int blocks;       // at most one to a multiprocessor
  void* workspace;  // for split-K: a block has 2 KB, and 256 bytes more per consumer and token
  Fusion fusion;
};

}  // namespace narrowcast
