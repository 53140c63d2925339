// Converts narrow codes to E4M3 in registers, eight at a time: the two strands of a word (common/codes.cuh).
//
// Every FP6, FP4 and INT4 value is exact in E4M3. Where the runs of a step have scales of their own, the
// values are also multiplied, in fp16, by their scale over the step's largest, and rounded. The reference is
// ops/gemm/kernels/mixed_input.py.
#pragma once

#include "common/codes.cuh"
#include "gemm/gemm.h"

namespace narrowcast {

// A byte for each code: `even` has codes 0 and 2 of one strand and then of the other, and `odd` codes 1
// and 3.
struct EightCodes {
  uint32_t even, odd;
};

// Scaled values are converted times 2, to stay clear of the subnormals. E2M3's factor just fits fp16 then.
constexpr float kHeadroom = 2;

// A step's unit is at least this share of any earlier one's, and at least kSmallestUnit. That keeps the sums
// finite when a step's weights are all but zero.
constexpr float kFloorShare = 0x1p-32f, kSmallestUnit = 0x1p-126f;

constexpr uint32_t kEachByte = 0x01010101, kByteSigns = 0x80 * kEachByte;

// Unlike __byte_perm, a selector with its top bit set fills the byte with that byte's sign.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// How many weights of a row share a scale, or with one scale to a row at least K.
inline int group_columns(const ScaleLayout& layout) {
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

// Turns the float codes in the low bits of fields of kWidth bits into a wider float format, but for the bias:
// the exponent becomes the low end of the wider one, which keeps subnormals right. One multiply-add moves the
// codes, and carries their signs up through a row of ones.
template <typename Format, int kWidth, int kWideMantissa>
__device__ uint32_t widen_fields(uint32_t fields) {
  constexpr int kShift = kWideMantissa - Format::kMantissaBits;
  constexpr uint32_t kEach = 0xffffffff / ((1 << kWidth) - 1), kTop = 1 << (kWidth - 1);
  const uint32_t codes = fields & (2 * Format::kSign - 1) * kEach;
  const uint32_t moved = codes * (1 << kShift) + (kTop - (Format::kSign << kShift)) * kEach;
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

// Each converter gives the values over kUnit. `prepare` takes a run's scale over the step's largest, and its
// stored word, which has INT4's zero point.
template <typename Format>
struct ExactConverter {
  static constexpr float kUnit = power_of_two(Fp8E4M3::kBias - Format::kBias);

  __device__ void prepare(float, uint32_t) {}

  __device__ EightCodes operator()(const Strands<Format>& strands) const {
    const auto [even, odd] = unpack(strands);
    return {widen_fields<Format, 8, 3>(even), widen_fields<Format, 8, 3>(odd)};
  }
};

// E4M3's first 16 codes are the multiples of 2^-9, so a magnitude is its own code.
template <>
struct ExactConverter<Int4> {
  static constexpr float kUnit = 0x1p9f;

  uint32_t zeros;

  __device__ void prepare(float, uint32_t stored) { zeros = (stored & Int4::kLargestCode) * kEachByte; }

  __device__ EightCodes operator()(const Strands<Int4>& strands) const {
    const auto convert = [&](uint32_t bytes) {
      const uint32_t codes = bytes & Int4::kLargestCode * kEachByte;
      return select_bits(kByteSigns, (zeros | kByteSigns) - codes, __vabsdiffu4(codes, zeros));
    };
    const auto [even, odd] = unpack(strands);
    return {convert(even), convert(odd)};
  }
};

// A 4-bit code selects its scaled value from a table in registers. FP4's table has only the magnitudes.
template <typename Format>
struct LookupConverter {
  static constexpr float kUnit = 1 / kHeadroom;
  static constexpr int kTableWords = kHasZeroPoint<Format> ? 4 : 2;

  uint32_t table[kTableWords];

  __device__ void prepare(float ratio, uint32_t stored) {
    const __half2 factor = __float2half2_rn(ratio * kHeadroom);
    const auto pair = [&](int code) {
      if constexpr (kHasZeroPoint<Format>) {
        const __half2 zero =
            __half2half2(__ushort_as_half(0x6400 | (stored & Int4::kLargestCode)));  // + 1024
        return __hmul2(__hsub2(__floats2half2_rn(1024 + code, 1025 + code), zero), factor);
      } else {
        return __hmul2(__floats2half2_rn(Format::decode(code), Format::decode(code + 1)), factor);
      }
    };
#pragma unroll
    for (int i = 0; i < kTableWords; ++i) table[i] = round_to_e4m3(pair(4 * i), pair(4 * i + 2));
  }

  __device__ EightCodes operator()(const Strands<Format>& strands) const {
    const uint32_t word = strands.first_bytes, selectors = word & 0x77777777;
    const auto look_up = [&](int first) {
      const uint32_t low = permute_bytes(table[first], table[first + 1], selectors);
      const uint32_t high = permute_bytes(table[first], table[first + 1], __byte_perm(selectors, 0, 0x32));
      return EightCodes{__byte_perm(low, high, 0x6420), __byte_perm(low, high, 0x7531)};
    };
    const auto [even, odd] = look_up(0);
    if constexpr (kHasZeroPoint<Format>) {
      const auto [upper_even, upper_odd] = look_up(2);
      return {select_bits(permute_bytes(word << 4, 0, 0xba98), upper_even, even),
              select_bits(permute_bytes(word, 0, 0xba98), upper_odd, odd)};
    } else {
      return {even ^ (word << 4 & kByteSigns), odd ^ (word & kByteSigns)};
    }
  }
};

// FP6 has too many values for a table, so each goes through fp16.
template <typename Format>
struct MultiplyConverter {
  static constexpr float kUnit = 1 / kHeadroom;

  __half2 factor;  // also corrects the bias

  __device__ void prepare(float ratio, uint32_t) {
    factor = __float2half2_rn(ratio * (kHeadroom * power_of_two(15 - Format::kBias)));
  }

  __device__ EightCodes operator()(const Strands<Format>& strands) const {
    const auto scaled = [&](int j) {
      const auto [halves, position] = strands.pair(j);
      const uint32_t pair = widen_fields<Format, 16, 10>(halves >> position);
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
