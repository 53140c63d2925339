// The parameters of a gated activation, such as SwiGLU. gated_activation.cuh has the formula.
#pragma once

#include "common/types.h"

namespace narrowcast {

// Makes one output from a gate channel and its up channel.
struct GatedActivation {
  int up_offset;  // rows from a gate's weights to its up's: 1 if interleaved; 0 for no activation
  float limit, shift, linear, cubic, quintic;

  // The weight row of channel `n`. Kernels number the channels gate, up, gate, up, whatever order they are
  // stored in. So one lane holds both sums in the epilogue, and the stored order need not change.
  NC_ANYWHERE int row_of(int n) const { return up_offset > 1 ? (n >> 1) + (n & 1) * up_offset : n; }
};

}  // namespace narrowcast
