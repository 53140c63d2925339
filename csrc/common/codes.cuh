// The bit order of a row of codes. ops/quant/packing.py is the same in Python.
//
// A row is a little-endian bit stream, unless its codes are under 8 bits and fill whole blocks. Each run of
// 32 codes is then interleaved into 8 strands: strand s is the bit stream of codes s, s + 8, s + 16 and s +
// 24. The strands' first 16 bits make 16 bytes, whose word q is what lane q of a tensor core's quad
// multiplies. That is a block of 4-bit codes. A block of 6-bit codes is two runs' 16 bytes, and 16 more in
// which the two runs' third bytes alternate.
//
// This order suits both mma.sync and wgmma, so all kernels read the same bytes and none reorders the tokens.
// Rows stay row-major, since storing them tile by tile gains under 2%.
#pragma once

#include "common/formats.cuh"

namespace narrowcast {

constexpr int kRun = 32;

template <typename Format>
constexpr int kBlockCodes = Format::kBits == 6 ? 2 * kRun : kRun;

template <typename Format>
__host__ __device__ constexpr bool is_interleaved(int64_t columns) {
  return Format::kBits < 8 && columns % kBlockCodes<Format> == 0;
}

// Two codes, which start at the same bit of the two halves of a word. The other bits are undefined.
struct CodePair {
  uint32_t halves;
  int position;
};

// Strands 2 q and 2 q + 1 of a run.
template <typename Format>
struct Strands {
  uint32_t first_bytes, third_bytes;
  int run_in_block;

  // Codes 8 j + 2 q and the next.
  __device__ CodePair pair(int j) const {
    if (Format::kBits == 4 || j < 2) return {first_bytes, j * Format::kBits};
    return {__byte_perm(first_bytes, third_bytes, 0x6341 + run_in_block * 0x1010), j * Format::kBits - 8};
  }
};

template <typename Format>
struct InterleavedRun {
  alignas(16) uint32_t first_bytes[4], third_bytes[4];
  int run_in_block = 0;

  // Where a run's two pieces are, in units of 16 bytes. Rows are whole blocks, so runs count across them.
  __device__ static uint64_t first_piece(uint64_t run) { return Format::kBits == 4 ? run : run + run / 2; }
  __device__ static uint64_t third_piece(uint64_t run) { return run / 2 * 3 + 2; }

  // `codes` is 16-byte aligned.
  __device__ void load(const uint8_t* codes, uint64_t run) {
    const auto* pieces = reinterpret_cast<const uint4*>(codes);
    reinterpret_cast<uint4&>(first_bytes) = __ldg(pieces + first_piece(run));
    if constexpr (Format::kBits == 6) {
      reinterpret_cast<uint4&>(third_bytes) = __ldg(pieces + third_piece(run));
      run_in_block = run % 2;
    }
  }

  __device__ Strands<Format> strands(int q) const { return {first_bytes[q], third_bytes[q], run_in_block}; }
};

// Reads one code of a row of `columns`, in either order, a byte at a time. The bits above it are undefined.
template <typename Format>
__device__ uint32_t read_code(const uint8_t* row, int64_t column, int64_t columns) {
  const bool interleaved = is_interleaved<Format>(columns);
  const int64_t run = column / kRun, bit = (interleaved ? column % kRun / 8 : column) * Format::kBits;
  const auto byte = [&](int64_t i) -> uint32_t {
    if (!interleaved) return row[i];
    const int64_t start = i < 2 ? InterleavedRun<Format>::first_piece(run) * 16 + i
                                : InterleavedRun<Format>::third_piece(run) * 16 + run % 2;
    return row[start + column % 8 * 2];
  };
  return (byte(bit / 8) | (bit % 8 + Format::kBits > 8 ? byte(bit / 8 + 1) << 8 : 0)) >> bit % 8;
}

// `kCount` consecutive codes of a bit stream. With constant positions, all of it stays in registers.
template <typename Format, int kCount>
struct PackedCodes {
  static constexpr int kBytes = kCount * Format::kBits / 8;
  // The widest access to which every run of kCount codes is aligned.
  static constexpr int kAlignment = kBytes % 16 == 0 ? 16 : kBytes & -kBytes;
  static_assert(kAlignment >= 2, "a run of codes must be a whole number of 16-bit words");

  alignas(16) uint32_t words[(kBytes + 3) / 4] = {};

  __device__ void add_pair(int first, uint32_t codes) {
    const int word = first * Format::kBits / 32, shift = first * Format::kBits % 32;
    words[word] |= codes << shift;
    if (shift + 2 * Format::kBits > 32) words[word + 1] |= codes >> (32 - shift);
  }

  // The bits above the pair are those that follow it.
  __device__ uint32_t pair(int first) const {
    const int word = first * Format::kBits / 32, shift = first * Format::kBits % 32;
    return shift + 2 * Format::kBits > 32 ? __funnelshift_r(words[word], words[word + 1], shift)
                                          : words[word] >> shift;
  }

  __device__ uint8_t byte(int i) const { return words[i / 4] >> (i % 4 * 8); }

  // Loads the `index`th kCount codes of `codes`.
  __device__ void load(const uint8_t* codes, uint64_t index) {
    const uint8_t* source = codes + index * kBytes;
#pragma unroll
    for (int i = 0; i < kBytes / kAlignment; ++i) {
      const Access access = __ldg(reinterpret_cast<const Access*>(source) + i);
      if constexpr (kAlignment == 2) {
        words[i / 2] |= uint32_t(access) << (i % 2 * 16);
      } else {
        reinterpret_cast<Access*>(words)[i] = access;
      }
    }
  }

  __device__ void store(uint8_t* target) const {
#pragma unroll
    for (int i = 0; i < kBytes / kAlignment; ++i) {
      reinterpret_cast<Access*>(target)[i] = reinterpret_cast<const Access*>(words)[i];
    }
  }

 private:
  using Access = std::conditional_t<
      kAlignment == 16, uint4,
      std::conditional_t<kAlignment == 8, uint2, std::conditional_t<kAlignment == 4, uint32_t, uint16_t>>>;
};

}  // namespace narrowcast
