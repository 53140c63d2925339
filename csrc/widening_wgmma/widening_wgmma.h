#pragma once

#include "widening_gemm/widening_gemm.h"

namespace narrowcast {

constexpr int kMostConsumers = 4, kMostParts = 16;

// Chosen in ops/widening_wgmma.py.
struct WgmmaTiling {
  int tokens;       // the most in one tile: a multiple of 16, up to 128
  int consumers;    // warpgroups, of 64 features each
  int most_parts;   // into which a tile's depth may be split: at most its steps
  int blocks;       // at most one to a multiprocessor
  void* workspace;  // for split tiles, a block has 2 KB, and 256 bytes more per consumer and token
};

}  // namespace narrowcast
