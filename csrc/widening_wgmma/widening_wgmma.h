#pragma once

#include <string>

#include "widening_gemm/problem.h"

namespace narrowcast {

// Chosen in ops/widening_wgmma.py.
struct WgmmaTiling {
  int tokens;      // the most in one tile: a multiple of 16, up to 128
  int consumers;   // up to 4 warpgroups, of 64 features each
  int most_parts;  // into which a tile's depth may be split: up to 16, and at most its steps
  int blocks;      // at most one to a multiprocessor
  int stages, flags;
  void* workspace;  // for split tiles: 2 KB to a block, and 256 bytes more per consumer and token
};

void widening_wgmma(const std::string& format, const WideningGemm&, const WgmmaTiling&, Stream);

}  // namespace narrowcast
