// The weight formats: how each encodes and decodes a value. ops/quant/formats.py is the same in Python.
#pragma once

#include <cuda_fp16.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/scale_layout.h"

namespace narrowcast {

__host__ __device__ constexpr float power_of_two(int exponent) {
  float result = 1;
  for (; exponent > 0; --exponent) result *= 2;
  for (; exponent < 0; ++exponent) result /= 2;
  return result;
}

// Codes are handled in pairs. Below 8 bits, each has its own half of the word, as in common/codes.cuh.
constexpr int pair_shift(int bits) { return bits < 8 ? 16 : bits; }

// Sign, exponent, mantissa, with subnormals. The top `kReserved` magnitudes are infinity or NaN.
template <int kExponent, int kMantissa, int kReserved = 0>
struct Minifloat {
  static constexpr int kBits = 1 + kExponent + kMantissa;
  static constexpr int kPairShift = pair_shift(kBits);
  static constexpr int kMantissaBits = kMantissa;
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr uint32_t kSign = 1 << (kBits - 1);
  static constexpr uint32_t kLargestCode = kSign - 1 - kReserved;
  static constexpr int kHighestExponent = int(kLargestCode >> kMantissa) - kBias;
  static constexpr float kLargest =
      ((1 << kMantissa) + kLargestCode % (1 << kMantissa)) * power_of_two(kHighestExponent - kMantissa);

  // `value` is at most kLargest in magnitude, give or take fp32 rounding.
  __device__ static uint32_t encode_nearest(float value) {
    // Adding a large power of two pushes the surplus bits out of fp32, which rounds them to even.
    constexpr float kLift = power_of_two(kSurplusBits);
    const float base = binade(value);
    return encode_exact(fmaf(base, -kLift, fmaf(base, kLift, fabsf(value))), value);
  }

  // Rounds away from zero with a probability equal to the distance from the code below. `random` is
  // uniform in [0, 1).
  __device__ static uint32_t encode_stochastic(float value, float random) {
    constexpr float kUnit = power_of_two(-kMantissa);
    const float step = binade(value) * kUnit;
    const float inverse_step = __uint_as_float(0x7f000000 - __float_as_uint(step));
    const float steps = fminf(fabsf(value), kLargest) * inverse_step;
    const float below = floorf(steps);
    return encode_exact((random < steps - below ? below + 1 : below) * step, value);
  }

  // Ignores the bits above the code.
  __device__ static float decode(uint32_t code) {
    constexpr float kRebias = power_of_two(127 - kBias);
    // An arithmetic shift copies the sign across the exponent bits that the format lacks.
    const int32_t extended = int32_t(code << (32 - kBits)) >> (8 - kExponent);
    return __uint_as_float(extended & (0x80000000 | (kSign - 1) << kSurplusBits)) * kRebias;
  }

  // Two codes, `low` in the low bits.
  __device__ static uint32_t encode_pair(float low, float high) {
    return encode_nearest(low) | encode_nearest(high) << kPairShift;
  }

  __device__ static float2 decode_pair(uint32_t codes) {
    return {decode(codes), decode(codes >> kPairShift)};
  }

 private:
  static constexpr int kSurplusBits = 23 - kMantissa;

  // The power of two at or below |value|; subnormals share the lowest one.
  __device__ static float binade(float value) {
    constexpr float kSmallestNormal = power_of_two(1 - kBias);
    return fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), kSmallestNormal);
  }

  // Rebiased, the format's subnormals line up with fp32's, and the code is a field of the float.
  __device__ static uint32_t encode_exact(float magnitude, float sign) {
    constexpr float kRebias = power_of_two(kBias - 127);
    return __float_as_uint(magnitude * kRebias) >> kSurplusBits |
           (__float_as_uint(sign) >> (32 - kBits) & kSign);
  }
};

// The FP8 formats have conversion instructions from sm_89 on, and a caller's own codes may be NaN.
struct Fp8E4M3 : Minifloat<4, 3, 1> {
#if __CUDA_ARCH__ >= 890
  __device__ static uint32_t encode_pair(float low, float high) {
    uint16_t codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }

  __device__ static float2 decode_pair(uint32_t codes) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(codes)));
    return __half22float2(reinterpret_cast<const __half2&>(halves));
  }
#else
  __device__ static float2 decode_pair(uint32_t codes) {
    const auto or_nan = [](float value) { return fabsf(value) > kLargest ? NAN : value; };
    return {or_nan(decode(codes)), or_nan(decode(codes >> 8))};
  }
#endif
};

struct Fp8E5M2 : Minifloat<5, 2, 4> {
#if __CUDA_ARCH__ >= 890
  __device__ static uint32_t encode_pair(float low, float high) {
    uint16_t codes;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }
#endif

  // A code is the top byte of an fp16.
  __device__ static float2 decode_pair(uint32_t codes) {
    const uint32_t halves = __byte_perm(codes, 0, 0x1404);
    return __half22float2(reinterpret_cast<const __half2&>(halves));
  }
};

// Rebiased, an FP6 format is the low end of the FP8 format with its mantissa, whose instruction can round it.
template <int kExponent, int kMantissa, typename Fp8>
struct Fp6 : Minifloat<kExponent, kMantissa> {
#if __CUDA_ARCH__ >= 890
  __device__ static uint32_t encode_pair(float low, float high) {
    constexpr float kRebias = power_of_two(Fp6::kBias - Fp8::kBias);
    const uint32_t wide = Fp8::encode_pair(low * kRebias, high * kRebias);
    return __byte_perm((wide & 0x1f1f) | (wide >> 2 & 0x2020), 0, 0x4140);
  }
#endif
};

using Fp6E3M2 = Fp6<3, 2, Fp8E5M2>;
using Fp6E2M3 = Fp6<2, 3, Fp8E4M3>;
using Fp12E4M7 = Minifloat<4, 7>;

// The code of a magnitude a is 2 a up to 2, a + 2 up to 4 and a / 2 + 4 above, which is the least of the
// three. Adding 2^23 rounds each to even and leaves it in the low bits of the float.
struct Fp4E2M1 : Minifloat<2, 1> {
  __device__ static uint32_t encode_pair(float low, float high) {
    const auto magnitude = [](float value) {
      const auto line = [=](float slope, float offset) {
        return __float_as_uint(fmaf(fabsf(value), slope, 0x1p23f + offset));
      };
      return __vimin3_u32(line(2, 0), line(1, 2), line(0.5f, 4));
    };
    uint32_t signs;  // __byte_perm lacks the selectors that fill a byte with a sign
    asm("prmt.b32 %0, %1, %2, 0xffbb;" : "=r"(signs) : "r"(__float_as_uint(low)), "r"(__float_as_uint(high)));
    return ((magnitude(high) * 0x10000 + magnitude(low)) & 0x70007) | (signs & 0x80008);
  }
};

// value = code x (scale x global scale). A row of stored scales is an E4M3 byte for each 16 codes, padded to
// whole words, and then a word with the global scale in fp32. A negative one divides by its magnitude.
struct Nvfp4 : Fp4E2M1 {
  static constexpr int kGroup = 16;

  template <typename Index>
  __host__ __device__ static Index global_scale_word(Index columns) {
    return (columns + 4 * kGroup - 1) / (4 * kGroup);
  }

  // For sums, in which the last bit does not matter.
  __device__ static float multiplier(float global_scale) {
    return global_scale < 0 ? __fdividef(-1, global_scale) : global_scale;
  }

  __device__ static float group_scale(uint8_t stored, float global_scale) {
    const float scale = Fp8E4M3::decode_pair(stored).x;
    return global_scale < 0 ? scale / -global_scale : scale * global_scale;
  }
};

template <typename Format>
constexpr bool kHasGlobalScale = std::is_same_v<Format, Nvfp4>;

// value = (code - zero) x scale. The zero point is kept in the low four bits of the stored scale.
struct Int4 {
  static constexpr int kBits = 4;
  static constexpr int kPairShift = pair_shift(kBits);
  static constexpr uint32_t kLargestCode = 15;
  static constexpr float kLargest = kLargestCode;

  __device__ static float zero_of(float stored) { return __float_as_uint(stored) & kLargestCode; }

  // `steps` is a whole number.
  __device__ static uint32_t encode(float steps, float stored) {
    return fminf(fmaxf(steps + zero_of(stored), 0), kLargestCode);
  }

  __device__ static float decode(uint32_t code, float stored) {
    return float(code & kLargestCode) - zero_of(stored);
  }
};

// What "int4" is if its scales have 16 bits, as in a checkpoint. A row of stored scales is padded to whole
// words. Its zero points follow, eight to a word, unless they are all 8.
struct CompactInt4 : Int4 {};

// The simplest such layout: bf16 scales, and no zero points.
struct SymmetricInt4 : Int4 {
  static constexpr uint32_t kZero = 8;
};

template <typename Format>
constexpr bool kIsCompact = std::is_same_v<Format, CompactInt4>;

template <typename Format>
constexpr bool kHasZeroPoint = std::is_base_of_v<Int4, Format>;

// Selects the fp32 scale in a word, or with `is_half` the bf16 one in its `high` or low half.
__device__ inline uint32_t scale_selector(bool is_half, bool high) {
  return !is_half ? 0x3210 : high ? 0x3254 : 0x1054;
}

// The selected scale as it would be stored in fp32, so with INT4's zero point.
template <typename Format>
__device__ float select_scale(uint32_t word, uint32_t selector) {
  constexpr uint32_t kZero = kHasZeroPoint<Format> ? SymmetricInt4::kZero : 0;
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(word) : "n"(kZero), "r"(selector));  // __byte_perm masks its selector
  return __uint_as_float(word);
}

// select_scale takes any 16-bit scale for bf16, with a zero point of 8. This corrects both for CompactInt4.
// `zeros` is the word with the zero point of `column`.
__device__ inline float correct_scale(float selected, const ScaleLayout& layout, uint32_t zeros, int column) {
  uint32_t word = __float_as_uint(selected);
  if (layout.is_fp16)
    word = __float_as_uint(__high2float(reinterpret_cast<__half2&>(word))) | SymmetricInt4::kZero;
  if (layout.zeros_at) {
    const uint32_t zero = zeros >> (column >> (layout.log_columns - 1) & 7) * Int4::kBits;
    word = (word & ~Int4::kLargestCode) | (zero & Int4::kLargestCode);
  }
  return __uint_as_float(word);
}

// A stored scale without its zero point.
template <typename Format>
__device__ float step_of(float scale) {
  return kHasZeroPoint<Format> ? __uint_as_float(__float_as_uint(scale) & ~Int4::kLargestCode) : scale;
}

template <typename Format>
__device__ float2 dequantize_pair(uint32_t codes, float scale) {
  float2 steps;
  if constexpr (kHasZeroPoint<Format>) {
    steps = {Format::decode(codes, scale), Format::decode(codes >> Format::kPairShift, scale)};
  } else {
    steps = Format::decode_pair(codes);
  }
  return {steps.x * step_of<Format>(scale), steps.y * step_of<Format>(scale)};
}

// The table of formats: calls `function` with the one named. op_builder reads these lines too, to compile a
// source once for each format.
template <typename Function>
void with_format(const std::string& name, Function function) {
  if (name == "fp8_e4m3") return function(Fp8E4M3{});
  if (name == "fp8_e5m2") return function(Fp8E5M2{});
  if (name == "fp6_e3m2") return function(Fp6E3M2{});
  if (name == "fp6_e2m3") return function(Fp6E2M3{});
  if (name == "fp4_e2m1") return function(Fp4E2M1{});
  if (name == "fp12_e4m7") return function(Fp12E4M7{});
  if (name == "int4") return function(Int4{});
  throw std::invalid_argument("no kernel knows the format " + name);
}

// The same, for the kernels that also read two levels of scales.
template <typename Function>
void with_any_format(const std::string& name, Function function) {
  if (name == "nvfp4") return function(Nvfp4{});
  with_format(name, function);
}

template <typename Function>
void with_float_format(const std::string& name, Function function) {
  with_format(name, [&]<typename Format>(Format format) {
    if constexpr (!kHasZeroPoint<Format>) return function(format);
    throw std::invalid_argument(name + " is not a float format");
  });
}

}  // namespace narrowcast
