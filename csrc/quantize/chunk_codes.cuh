// The codes of one thread's 16 values, and how they are stored.
#pragma once

#include "common/codes.cuh"
#include "common/launch.cuh"

namespace narrowcast {

constexpr int kChunkValues = 16;

// Half a run: two codes of each strand, with strands 2 q and 2 q + 1 in the halves of word q.
template <typename Format>
struct HalfStrands {
  static constexpr int kBits = Format::kBits, kBytes = kChunkValues * kBits / 8;

  uint32_t words[4] = {};

  __device__ void add_pair(int first, uint32_t codes) { words[first / 2 % 4] |= codes << first / 8 * kBits; }

  // Byte `i` of the plain bit stream.
  __device__ uint8_t byte(int i) const {
    const auto code = [&](int n) {
      return words[n / 2 % 4] >> (n % 2 * 16 + n / 8 * kBits) & ((1 << kBits) - 1);
    };
    const int first = i * 8 / kBits;
    return (code(first) | code(first + 1) << kBits) >> (i * 8 - first * kBits);
  }

  // An even lane has a run's first half and the next lane its second. They trade words, so that each has four
  // whole strands, and writes 8 of the run's first 16 bytes.
  __device__ void store_interleaved(uint8_t* row, uint64_t run, bool wanted) const {
    const bool second = lane_id() % 2;
    uint32_t first_bytes[2], third_bytes[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t other = __shfl_xor_sync(kWholeWarp, second ? words[i] : words[2 + i], 1);
      const uint32_t early = second ? other : words[i], late = second ? words[2 + i] : other;
      first_bytes[i] = early | (kBits == 4 ? late << 8 : late << 12 & 0xf000f000);
      third_bytes[i] = late >> 4;
    }
    auto* pieces = reinterpret_cast<uint4*>(row);
    if (wanted) {
      reinterpret_cast<uint2*>(pieces + InterleavedRun<Format>::first_piece(run))[second] = {first_bytes[0],
                                                                                             first_bytes[1]};
    }
    if constexpr (kBits == 6) {  // the block's two runs trade likewise
      const bool odd = run % 2;
      const uint32_t other = __shfl_xor_sync(kWholeWarp, odd ? third_bytes[0] : third_bytes[1], 2);
      const uint32_t both = __byte_perm(odd ? other : third_bytes[0], odd ? third_bytes[1] : other, 0x6240);
      if (wanted)
        reinterpret_cast<uint32_t*>(pieces + InterleavedRun<Format>::third_piece(run))[2 * second + odd] =
            both;
    }
  }
};

template <typename Format>
using ChunkCodes =
    std::conditional_t<(Format::kBits < 8), HalfStrands<Format>, PackedCodes<Format, kChunkValues>>;

}  // namespace narrowcast
