// The layout of the KV cache: tiles of 16 tokens of one head, in the order of the tensor cores' operands.
// ops/attention/layout.py is the same in Python.
//
// A tile is the keys' codes, the values', and a bf16 scale and shift for each side, group and token. Lane
// 4 g + t has a list of pairs on each side, in which pair j x head_size / 8 + r is
//
//   of the keys:    dims 8 r + 2 t and the next, of token 4 (g / 2) + 2 j + g % 2
//   of the values:  dim 8 r + g, of tokens 4 t + 2 j and the next
//
// so its scores are those of tokens 4 t to 4 t + 3, whose weights it must then supply. A pair's codes lie in
// the two halves of a word, and the lanes' words alternate four at a time. No byte is shared by two tokens.
#pragma once

#include "attention/kv_cache.h"
#include "common/attention/lanes.cuh"
#include "common/dtype.cuh"
#include "common/launch.cuh"

namespace narrowcast {

constexpr int kRotated = 2 * kWarpSize;  // values that int4 rotates together, and that share a scale

template <int kCodeBits, int kHeadSize>
struct Tile {
  static constexpr int kBits = kCodeBits, kDims = kHeadSize;
  static constexpr int kGroups = kBits == 4 ? kDims / kRotated : kBits == 8;
  static constexpr int kCodeBytes = kTileTokens * kDims * kBits / 8;
  static constexpr int kBytes = 2 * (kCodeBytes + kGroups * kTileTokens * sizeof(uint32_t));
  using Recent = Tile<16, kDims>;

  __device__ static int code_at(int side, int token, int dim) {
    const int lane = side == kKeys ? (token / 4 * 2 + token % 2) * 4 + dim % 8 / 2 : dim % 8 * 4 + token / 4;
    const int half = (side == kKeys ? dim : token) % 2;
    const int bit = (token / 2 % 2 * (kDims / 8) + dim / 8) * kBits, word = bit / 16;
    return side * kCodeBytes + (word / 4 * kWarpSize + lane) * 16 + word % 4 * 4 + half * 2 + bit % 16 / 8;
  }

  __device__ static int scale_at(int side, int group, int token) {
    return 2 * kCodeBytes + ((side * kGroups + group) * kTileTokens + token) * sizeof(uint32_t);
  }

  // A packed token's first scale and first two bytes of codes, by which it can be told from another.
  __device__ static uint32_t tag_of(uint32_t scale, uint8_t first, uint8_t second) {
    return scale ^ uint32_t(first | second << 8) << 16;
  }

  __device__ static uint32_t tag_of(const uint8_t* tile, int side, int token) {
    return tag_of(reinterpret_cast<const uint32_t&>(tile[scale_at(side, 0, token)]),
                  tile[code_at(side, token, 0)], tile[code_at(side, token, 1)]);
  }

  __device__ static uint8_t* find(const Cache& cache, int64_t page, int head, uint32_t token) {
    const int64_t first = (page * cache.heads + head) * (kPageTokens / kTileTokens);
    return cache.pool + (first + token % kPageTokens / kTileTokens) * kBytes;
  }
};

template <typename Function>
void with_tile(const Cache& cache, Function function) {
  with_head_size(cache.head_size, [&]<int kDims>() {
    cache.bits == 4 ? function(Tile<4, kDims>{}) : function(Tile<8, kDims>{});
  });
}

// The sequence's length, if it has room for `more` tokens. Otherwise -1, and a device error flag is set.
__device__ inline int checked_length(const Cache& cache, int sequence, int more = 0) {
  const int64_t length = cache.lengths[sequence];
  if (length >= 0 && length <= int64_t(cache.sequence_pages) * kPageTokens - more) return length;
  cache.errors[kLengthOutsideCache] = 1;
  return -1;
}

__device__ inline int64_t page_of(const Cache& cache, int sequence, uint32_t token) {
  return cache.block_table[int64_t(sequence) * cache.sequence_pages + token / kPageTokens];
}

__device__ inline bool check_page(const Cache& cache, int64_t page) {
  const bool inside = page >= 0 && page < cache.pages;
  if (!inside) cache.errors[kPageOutsidePool] = 1;
  return inside;
}

// The last tokens that were appended to one head of a sequence, token i in slot i % kRecentTokens. A sequence
// may have fewer, if it has borrowed pages, been shortened, or taken over the row of another, which the tags
// show.
template <typename Tile>
struct alignas(16) RecentTokens {
  uint8_t tiles[kRecentTokens / kTileTokens][Tile::Recent::kBytes];
  uint32_t tags[2][kRecentTokens];  // of each side
  int begin, end;

  __device__ static RecentTokens& of(const Cache& cache, int sequence, int head) {
    return reinterpret_cast<RecentTokens*>(cache.recent)[int64_t(sequence) * cache.heads + head];
  }

  __device__ uint8_t* tile_of(uint32_t token) { return tiles[token % kRecentTokens / kTileTokens]; }

  // The tokens from here up to `length` are to be read from the tiles. A whole warp calls this, a lane to a
  // token.
  __device__ int first_of(const Cache& cache, int sequence, int head, int length) const {
    static_assert(kRecentTokens == kWarpSize);
    const int token = length - kRecentTokens + lane_id();
    const int64_t page = token >= 0 ? page_of(cache, sequence, token) : -1;
    bool is_ours = page >= 0 && page < cache.pages;
    if (is_ours) {
      const uint8_t* const tile = Tile::find(cache, page, head, token);
#pragma unroll
      for (int side = kKeys; side <= kValues; ++side)
        is_ours &= tags[side][token % kRecentTokens] == Tile::tag_of(tile, side, token % kTileTokens);
    }
    const int first_ours = length - __clz(__ballot_sync(kWholeWarp, !is_ours));
    return length <= end ? max(min(begin, length), first_ours) : length;
  }

  __device__ void extend(int start, int tokens) {
    begin = max(begin <= start && start <= end ? begin : start, start + tokens - kRecentTokens);
    end = start + tokens;
  }
};

// A step of a Hadamard transform, between lanes.
__device__ inline float butterfly(float own, int distance) {
  return fmaf(own, lane_id() & distance ? -1 : 1, __shfl_xor_sync(kWholeWarp, own, distance));
}

// The steps of the transform between the values that one lane holds.
template <int kCount>
__device__ void butterflies_within_lane(float (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = low + high, values[i + distance] = low - high;
    }
  }
}

// The signs applied before and after the transform. Without them, an offset of all channels would become one
// outlier.
__device__ inline float with_sign(float value, int dim) {
  const int both = dim & dim >> 3;
  return value * ((both ^ both >> 1 ^ both >> 2) & 1 ? -1 : 1);
}

// The Hadamard rotation of 64 values, with kCount neighbours to a lane. It is its own inverse, and spreads a
// key's outlier channels over their group.
template <int kCount>
__device__ void rotate(float (&values)[kCount]) {
  const int dim = kCount * lane_id() % kRotated;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= with_sign(1.f / 8, dim + i);
  butterflies_within_lane(values);
#pragma unroll
  for (int distance = 1; distance < kRotated / kCount; distance *= 2) {
#pragma unroll
    for (float& value : values) value = butterfly(value, distance);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = with_sign(values[i], dim + i);
}

}  // namespace narrowcast
