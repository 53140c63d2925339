// Dequantizes weights in registers, into the 16-bit operands of the tensor cores, two to a register.
//
// A float code is shifted so that its exponent is the low end of the 16-bit type's. That is its value,
// subnormals included, but for the exponent's bias, which one multiplication corrects together with the
// scale. An integer code is put into the mantissa of a power of two, and the zero point likewise.
#pragma once

#include "common/codes.cuh"
#include "common/dtype.cuh"
#include "common/launch.cuh"

namespace narrowcast {

// With kScaled, scales multiply the dequantized weights. Otherwise a row has one, which the epilogue applies.
// NVFP4 has both kinds, and so its weights are exact: a code times an E4M3 scale fits either 16-bit type.
template <typename TheFormat, DType kTheDType, bool kIsScaled>
class Dequantizer {
  static constexpr bool kIsBFloat16 = kTheDType == DType::kBFloat16;
  static constexpr bool kIsSymmetric = std::is_same_v<TheFormat, SymmetricInt4>;
  using Pair = std::conditional_t<kIsBFloat16, __nv_bfloat162, __half2>;

 public:
  using Format = TheFormat;
  static constexpr DType kDType = kTheDType;
  static constexpr bool kScaled = kIsScaled;
  static constexpr bool kHasRowScale = !kScaled || kHasGlobalScale<Format>;

  // Where in a row of scales the epilogue's is.
  __device__ static int row_scale_word(int k) {
    return kHasGlobalScale<Format> ? Nvfp4::global_scale_word(k) : 0;
  }

  // The scales of the two rows that a lane has in an MMA, one in each half.
  struct Scales {
    Pair factors, zeros;
  };

  // Whether the scales are bf16 numbers, which may be stored two to a word.
  static constexpr bool kBf16Scales =
      kIsSymmetric || (!kHasRowScale && Format::kBits < 8 && !kHasZeroPoint<Format>);

  // Makes Scales from the two rows' stored words, or with kBf16Scales from their low or high halves.
  __device__ static Scales prepare(float first, float second, bool low) {
    if constexpr (kBf16Scales) {
      const uint32_t both =
          __byte_perm(__float_as_uint(first), __float_as_uint(second), low ? 0x5410 : 0x7632);
      if constexpr (kIsBFloat16 && kIsSymmetric) return {as_pair(both)};
      if constexpr (kIsBFloat16 && !kIsSymmetric)
        return {__hmul2(as_pair(both), power<kMissingBias - kLogUnit>())};
      first = __uint_as_float(both << 16), second = __uint_as_float(both & 0xffff0000);
    }
    return prepare(first, second);
  }

  // The same from two fp32 scales.
  __device__ static Scales prepare(float first, float second) {
    if constexpr (kHasZeroPoint<Format>) {
      const uint32_t low_halves = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x5410);
      return {as_pair(pack_pair(kDType, first, second)), lift_integers(low_halves)};
    } else if constexpr (kIsBFloat16) {
      return {__hmul2(as_pair(pack_pair(kDType, first, second)), power<kMissingBias - kLogUnit>())};
    } else {
      constexpr float kTop = power_of_two(Format::kHighestExponent);
      return {as_pair(pack_pair(kDType, first * kTop, second * kTop))};
    }
  }

  // The same from CompactInt4's words, once they are in kDType. Each half of `zeros` has a row's byte of
  // zero points.
  __device__ static Scales prepare_compact(uint32_t first, uint32_t second, uint32_t zeros, bool low) {
    return {as_pair(__byte_perm(first, second, low ? 0x5410 : 0x7632)),
            lift_integers(zeros >> (low ? 0 : 4))};
  }

  // Converts words of two 16-bit scales to kDType.
  template <int kCount>
  __device__ static void convert_scales(uint32_t (&words)[kCount], bool is_fp16) {
    if (is_fp16 != kIsBFloat16) return;
#pragma unroll
    for (uint32_t& word : words) {
      const float2 scales = unpack_pair(kIsBFloat16 ? DType::kFloat16 : DType::kBFloat16, word);
      word = pack_pair(kDType, scales.x, scales.y);
    }
  }

  // Makes Scales from NVFP4's, which are the `byte`th of the two rows' words.
  __device__ static Scales prepare_e4m3(float first, float second, int byte) {
    const uint32_t both =
        __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x4400 + byte * 0x1111);
    // In fp16 this leaves the scales times 2^7, and in bf16 times 2^94. Neither overflows.
    const uint32_t scales = Dequantizer<Fp8E4M3, kDType, false>::convert({both & 0x00ff00ff, 0}, {});
    return {__hmul2(as_pair(scales), power<kIsBFloat16 ? kMissingBias : 15>())};
  }

  // The Scales of another lane, among each `width`.
  __device__ static Scales from_lane(Scales scales, int lane, int width = 4) {
    if constexpr (kScaled) scales.factors = __shfl_sync(kWholeWarp, scales.factors, lane, width);
    if constexpr (kHasZeroPoint<Format> && !kIsSymmetric)
      scales.zeros = __shfl_sync(kWholeWarp, scales.zeros, lane, width);
    return scales;
  }

  // Unpacks the two FP8 codes in the low bytes of `codes`, or in the high.
  __device__ static CodePair unpack_fp8(uint32_t codes, bool high = false) {
    return {__byte_perm(codes, 0, high ? 0x4342 : 0x4140), 0};
  }

  // Two codes of one row.
  __device__ static uint32_t convert(CodePair codes, const Scales& scales, int row) {
    const auto own = [=](Pair both) { return row ? Pair{both.y, both.y} : Pair{both.x, both.x}; };
    return convert(codes, {own(scales.factors), own(scales.zeros)});
  }

  // A code of each row.
  __device__ static uint32_t convert(CodePair codes, const Scales& scales) {
    Pair values;
    if constexpr (kHasZeroPoint<Format>) {
      const Pair zeros = kIsSymmetric ? as_pair((kLift + SymmetricInt4::kZero) * 0x10001) : scales.zeros;
      values = __hsub2(lift_integers(codes.halves >> codes.position), zeros);
    } else {
      values = place(codes);
      if constexpr (kIsBFloat16 && !kScaled) values = __hmul2(values, power<kMissingBias - kLogUnit>());
      // fp16 has no range for a scale that also corrects the bias.
      if constexpr (!kIsBFloat16 && !kHasRowScale)
        values = __hmul2(values, power<kMissingBias - Format::kHighestExponent>());
    }
    if constexpr (kScaled) values = __hmul2(values, scales.factors);
    // The compiler merges this addition with the multiplication before it.
    if constexpr (Format::kBits == 8) values = __hadd2(values, nan_if_reserved(place(codes)));
    return reinterpret_cast<const uint32_t&>(values);
  }

  // Applies a channel's scale and bias to its sums. It has two factors, since no single order of the
  // multiplications is safe in fp32.
  struct OutputScale {
    float first, second, bias;

    __device__ OutputScale(float row_scale, float bias) : bias(bias) {
      constexpr float kUnit = power_of_two(kLogUnit);
      if (kHasGlobalScale<Format>) row_scale = Nvfp4::multiplier(row_scale);
      first = row_scale > 1 ? row_scale : row_scale * kUnit;
      second = row_scale > 1 ? kUnit : 1;
    }

    __device__ float operator()(float sum) const {
      return fmaf(kHasRowScale ? sum * second : sum, first, bias);
    }
  };

 private:
  static constexpr int kTargetMantissa = kIsBFloat16 ? 7 : 10, kTargetBias = kIsBFloat16 ? 127 : 15;
  static constexpr uint32_t kLift = (kTargetMantissa + kTargetBias) << kTargetMantissa;  // 2^kTargetMantissa
  static constexpr int kMissingBias = [] {
    if constexpr (kHasZeroPoint<Format>) {
      return 0;
    } else {
      return kTargetBias - Format::kBias;
    }
  }();
  // Dequantized weights are their values over 2^kLogUnit. In bf16, that leaves room for scales up to 2^32,
  // and for sums of any tokens. In fp16, as much of the bias as no scale corrects is left to the fp32 sums.
  static constexpr int kLogUnit = kHasZeroPoint<Format>     ? 0
                                  : kIsBFloat16             ? 32
                                  : kHasGlobalScale<Format> ? kMissingBias - 7
                                  : kScaled                 ? 0
                                                            : kMissingBias;

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  template <int kExponent>
  __device__ static Pair power() {
    constexpr uint32_t kBits = kExponent > -kTargetBias
                                   ? (kExponent + kTargetBias) << kTargetMantissa
                                   : 1 << (kTargetMantissa - 1 + kExponent + kTargetBias);
    return as_pair(kBits * 0x10001);
  }

  // 2^kTargetMantissa plus the low four bits of each half.
  __device__ static Pair lift_integers(uint32_t halves) {
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(halves) : "n"(kLift * 0x10001));  // one op, not two
    return as_pair(halves);
  }

  // NaN for a code that is NaN or infinite, which `place` makes a large number, and zero for any other.
  // Magnitudes are in the same order as fp16, which every card compares in one instruction.
  __device__ static Pair nan_if_reserved(Pair placed) {
    constexpr uint32_t kLargest = Format::kLargestCode << (kTargetMantissa - Format::kMantissaBits);
    const __half2 largest = __half2_raw{kLargest, kLargest};
    return as_pair(__hgt2_mask(__habs2(reinterpret_cast<const __half2&>(placed)), largest));
  }

  __device__ static Pair place(CodePair codes) {
    constexpr int kPlace = kTargetMantissa - Format::kMantissaBits;
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = ((Format::kSign - 1) << kPlace) * 0x10001;
    constexpr uint32_t kCodes = (2 * Format::kSign - 1) * 0x10001;
    auto [halves, position] = codes;
    if constexpr (Format::kBits == 4 && kIsBFloat16) {
      // In bf16 a sign lies so far from its magnitude that the two codes of a byte can be separated at once.
      uint32_t separated;
      asm("lop3.b32 %0, %1, %2, 0x01dc01dc, 0xe4;"
          : "=r"(separated)
          : "r"(position < 8 ? halves << 2 : halves >> 6), "r"(position < 8 ? halves << 8 : halves));
      return as_pair((position % 8 ? separated : separated << 4) & (kSigns | kMagnitudes));
    }
    if (position > kPlace) {
      halves >>= position - kPlace;
      if (position + Format::kBits == 16) return as_pair((codes.halves & kSigns) | (halves & kMagnitudes));
      position = kPlace;
    }
    if (Format::kBits < 8) halves &= kCodes << position;
    // One multiply-add moves the codes into place, and carries their signs up through a row of ones.
    constexpr uint32_t kOnes = kSigns - (Format::kSign << kPlace) * 0x10001;
    // gridDim.z is 1, but hides the power of two: a shift would go to the logic pipe, which is the busy one.
    asm("mad.lo.u32 %0, %0, %1, %2;" : "+r"(halves) : "r"(gridDim.z << (kPlace - position)), "n"(kOnes));
    return as_pair(halves & (kSigns | kMagnitudes));
  }
};

}  // namespace narrowcast
