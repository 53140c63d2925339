// The order of tokens, and two ways to cut a range of them into the bins of a histogram.
#pragma once

#include <cfloat>

#include "common/launch.cuh"
#include "sampling/sampling.h"

namespace narrowcast {

// A logit's bits and then the token, so that keys compare as a stable sort by logit orders the tokens.
using Key = int64_t;

constexpr int kTokenBits = 19, kLastToken = (1 << kTokenBits) - 1, kBinBits = 10, kBins = 1 << kBinBits;
constexpr Key kNoKey = -1;
static_assert(kMaxChunks * kChunkTokens <= kLastToken + 1, "a key must hold any token");

__device__ inline Key key_of(float logit, int token = 0) {
  const uint32_t bits = __float_as_uint(logit + 0.f);  // -0 ties with 0
  return Key(bits >> 31 ? ~bits : bits | 1u << 31) << kTokenBits | token;
}

__device__ inline float logit_of(Key key) {
  const uint32_t bits = key >> kTokenBits;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

__device__ inline int token_of(Key key) { return key & kLastToken; }

// Both ends belong to it.
struct Range {
  Key low, high;

  __device__ bool has(Key key) const { return low <= key && key <= high; }
};

// Bins of equal width in logits, from the highest down; the last takes all the rest. A float's leading bits
// would crowd a row into a few bins. The width is a power of two, so the edges are exact.
struct LinearBins {
  static constexpr float kMagic = 0x1.8p23f;  // adding it leaves a number's integer part in the last bits
  static constexpr float kMaxSpan = 63;
  Range whole;
  float width, inverse, top;

  __device__ explicit LinearBins(Range range) : whole(range) {
    const float high = logit_of(range.high), span = fminf(high - logit_of(range.low), kMaxSpan);
    const float least = fmaxf(span / (kBins - 2), fmaxf(fabsf(high) * 0x1p-21f, 0x1p-60f));
    width = __uint_as_float((__float_as_uint(least) + 0x7fffff) & 0x7f800000);
    inverse = 1 / width;
    top = __fmaf_rd(high, inverse, kMagic);
  }

  __device__ int of(float logit) const {
    return __float_as_uint(top) -
           __float_as_uint(fmaxf(__fmaf_rd(logit, inverse, kMagic), top - (kBins - 1)));
  }

  __device__ Range range(int bin) const {
    const auto edge = [&](int above) { return key_of((top - kMagic - above) * width); };
    return {bin == kBins - 1 ? whole.low : max(edge(bin), whole.low),
            bin == 0 ? whole.high : edge(bin - 1) - 1};
  }
};

// Bins of equal width in keys, from the highest down. Repeated, they part any two tokens.
struct RadixBins {
  Range whole;
  int shift;

  __device__ explicit RadixBins(Range range) : whole(range) {
    shift = max(64 - __clzll(range.high - range.low) - kBinBits, 0);
  }

  __device__ int of(Key key) const { return (whole.high - key) >> shift; }

  __device__ Range range(int bin) const {
    return {max(whole.high - (Key(bin + 1) << shift) + 1, whole.low), whole.high - (Key(bin) << shift)};
  }
};

}  // namespace narrowcast
