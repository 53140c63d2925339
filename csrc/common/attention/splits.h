// What packed and unquantized caches have in common: their pages, and how decode attention splits them.
#pragma once

#include "common/types.h"

namespace narrowcast {

constexpr int kTileTokens = 16, kPageTokens = 64;

enum Side : int { kKeys, kValues };

// Calls `function` for the smallest size of head that has kernels, and holds `size` values.
template <typename Function>
void with_head_size(int size, Function function) {
  size <= 64    ? function.template operator()<64>()
  : size <= 128 ? function.template operator()<128>()
                : function.template operator()<256>();
}

struct Splits {
  int count;          // of a sequence: up to 64
  float* partials;    // [heads of all sequences, count] of Partial, unless a cluster merges them
  const void* sinks;  // [heads], or null
  void* output;       // [batch, heads, head size]
  DType sinks_dtype, dtype;
  int batch, heads, head_size;
};

}  // namespace narrowcast
