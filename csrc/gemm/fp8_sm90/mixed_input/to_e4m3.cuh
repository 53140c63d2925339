// Converts narrow codes to E4M3 in registers, eight at a time: the two strands of a word (common/codes.cuh).
//
// FP6 and FP4 values are exact in E4M3, and a row's scale is left to the epilogue. Group scales are folded
// in: a value is multiplied, in fp16, by its scale over a unit, and rounded. The unit is a power of two, so
// the rounding does not depend on it. The reference is ops/gemm/kernels/mixed_input.py.
#pragma once

#include "common/codes.cuh"
#include "gemm/gemm.h"

namespace narrowcast {

// A byte for each code: `even` has codes 0 and 2 of one strand and then of the other, and `odd` codes 1
// and 3.
struct EightCodes {
  uint32_t even, odd;
};

// The most that a scale may be, over its unit, for every converter's values to fit E4M3.
constexpr float kMaxRatio = 14;

constexpr float kSmallestUnit = 0x1p-126f;

// The unit that leaves `scale` a ratio from 1 up to 2. A row's only scale is its own unit, which is exact.
__device__ inline float unit_for(float scale, bool is_only) {
  return is_only ? scale : __uint_as_float(__float_as_uint(scale) & 0x7f800000);
}

constexpr uint32_t kEachByte = 0x01010101, kByteSigns = 0x80 * kEachByte;

// Unlike __byte_perm, a selector with its top bit set fills the byte with that byte's sign.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// How many weights of a row share a scale, or with one scale to a row at least K.
NC_ANYWHERE inline int group_columns(const ScaleLayout& layout) {
  return layout.half_columns ? layout.half_columns : 1 << layout.log_columns;
}

__device__ inline uint32_t select_bits(uint32_t mask, uint32_t if_set, uint32_t if_clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(if_set), "r"(if_clear));
  return mask;
}

__device__ inline uint32_t round_to_e4m3(__half2 low, __half2 high) {
  uint32_t codes;
  asm("{ .reg .b16 low, high;\n"
      "  cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;\n"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "r"(reinterpret_cast<uint32_t&>(low)), "r"(reinterpret_cast<uint32_t&>(high)));
  return codes;
}

// Turns the float codes at `position` in fields of kWidth bits into a wider float format, but for the bias:
// the exponent becomes the low end of the wider one, which keeps subnormals right. One multiply-add moves the
// codes, and carries their signs up through a row of ones.
template <typename Format, int kWidth, int kWideMantissa>
__device__ uint32_t widen_fields(uint32_t fields, int position = 0) {
  constexpr int kShift = kWideMantissa - Format::kMantissaBits;
  constexpr uint32_t kEach = 0xffffffff / ((1 << kWidth) - 1), kTop = 1 << (kWidth - 1);
  if (position > kShift) fields >>= position, position = 0;
  const uint32_t codes = fields & (2 * Format::kSign - 1) * kEach << position;
  const uint32_t moved = codes * (1 << (kShift - position)) + (kTop - (Format::kSign << kShift)) * kEach;
  return moved & (kTop | (Format::kSign - 1) << kShift) * kEach;
}

// The codes in the low bits of their bytes. The other bits are anything.
template <typename Format>
__device__ EightCodes unpack(const Strands<Format>& strands) {
  if constexpr (Format::kBits == 4) {
    return {strands.first_bytes, strands.first_bytes >> 4};
  } else {
    const uint32_t first = strands.first_bytes, last = strands.pair(2).halves;  // bytes 0 and 1; 1 and 2
    return {select_bits(0x00ff00ff, first, last << 4), select_bits(0x00ff00ff, first >> 6, last >> 2)};
  }
}

// Each converter gives the values over kUnit. A scaling one is prepared with a run's scale over its unit, and
// its stored word, which has INT4's zero point.
template <typename Format>
struct ExactConverter {
  static constexpr float kUnit = power_of_two(Fp8E4M3::kBias - Format::kBias);

  __device__ EightCodes operator()(const Strands<Format>& strands) const {
    const auto [even, odd] = unpack(strands);
    return {widen_fields<Format, 8, 3>(even), widen_fields<Format, 8, 3>(odd)};
  }
};

// A 4-bit code selects its scaled value from a table in registers. FP4's table has only the magnitudes.
template <typename Format>
struct LookupConverter {
  static constexpr float kUnit = 0.5;
  static constexpr int kTableWords = kHasZeroPoint<Format> ? 4 : 2;

  uint32_t table[kTableWords];

  __device__ void prepare(float ratio, uint32_t stored) {
#pragma unroll
    for (int i = 0; i < kTableWords; ++i) table[i] = table_word(i, ratio, stored);
  }

  __device__ EightCodes operator()(const Strands<Format>& strands) const {
    const uint32_t word = strands.first_bytes, entries = word & 0x77777777;
    const uint32_t halves = (word >> 1 & 0x44444444) | 0x32103210;  // of INT4's table
    const auto look_up = [&](int shift) {
      const uint32_t low = permute_bytes(table[0], table[1], entries >> shift);
      if constexpr (!kHasZeroPoint<Format>)
        return low;
      else
        return permute_bytes(low, permute_bytes(table[2], table[3], entries >> shift), halves >> shift);
    };
    const uint32_t first = look_up(0), second = look_up(16), signs = kHasZeroPoint<Format> ? 0 : kByteSigns;
    return {__byte_perm(first, second, 0x6420) ^ (word << 4 & signs),
            __byte_perm(first, second, 0x7531) ^ (word & signs)};
  }

 private:
  __device__ static uint32_t table_word(int i, float ratio, uint32_t stored) {
    const __half2 factor = __float2half2_rn(ratio);
    const auto pair = [&](int code) {
      if constexpr (kHasZeroPoint<Format>) {
        // In fp16, 2048 + 2 n is 0x6800 + n.
        const uint32_t codes = 0x68016800 + code * 0x10001;
        const __half2 zero = __half2half2(__ushort_as_half(0x6800 | (stored & Int4::kLargestCode)));
        return __hmul2(__hsub2(reinterpret_cast<const __half2&>(codes), zero), factor);
      } else {
        return __hmul2(__floats2half2_rn(Format::decode(code) / kUnit, Format::decode(code + 1) / kUnit),
                       factor);
      }
    };
    return round_to_e4m3(pair(4 * i), pair(4 * i + 2));
  }
};

// FP6 has too many values for a table, so each goes through fp16.
template <typename Format>
struct MultiplyConverter {
  static constexpr float kLift = 0x1p12f;  // the most that keeps the factor finite
  static constexpr float kUnit = power_of_two(15 - Format::kBias) / kLift;

  __half2 factor;  // also corrects most of the bias

  __device__ void prepare(float ratio, uint32_t) { factor = __float2half2_rn(ratio * kLift); }

  __device__ EightCodes operator()(const Strands<Format>& strands) const {
    const auto scaled = [&](int j) {
      const auto [halves, position] = strands.pair(j);
      const uint32_t pair = widen_fields<Format, 16, 10>(halves, position);
      return __hmul2(reinterpret_cast<const __half2&>(pair), factor);
    };
    const auto four = [&](int j) { return __byte_perm(round_to_e4m3(scaled(j), scaled(j + 2)), 0, 0x3120); };
    return {four(0), four(1)};
  }
};

template <typename Format>
using ScalingConverter =
    std::conditional_t<Format::kBits == 4, LookupConverter<Format>, MultiplyConverter<Format>>;

}  // namespace narrowcast
