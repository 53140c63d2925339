// Turns packed codes into 16-bit operands of mma.sync, two to a register.
//
// Two codes widen together most cheaply when they lie at the same place in two 16-bit windows of the bit
// stream. Those are not neighbours, but the order of a dot product is free, so the tokens are paired up to
// match.
#pragma once

#include "common/dtype.cuh"
#include "common/formats.cuh"

namespace narrowcast {

// A lane's share of one row in one step.
constexpr int kRun = 32;

template <DType kDType>
struct Pairs {
  static constexpr int kExponentBits = kDType == DType::kBFloat16 ? 8 : 5;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;

  __device__ static uint32_t multiply(uint32_t a, uint32_t b) {
    if constexpr (kDType == DType::kBFloat16) {  // sm_80 has no plain multiply; adding -0 changes nothing
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    } else {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  // sums[16, 8] += a[16, 16] x b[8, 16]^T
  __device__ static void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define NC_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (kDType == DType::kBFloat16) {
      NC_MMA("bf16");
    } else {
      NC_MMA("f16");
    }
#undef NC_MMA
  }
};

template <typename Format, DType kDType, bool kGrouped>
struct Widening {
  using Codes = PackedCodes<Format, kRun>;
  using Tokens = Vector<uint32_t, kRun / 2>;

  // Codes widen to their value over kUnit, which puts the largest below 2. A scale times kUnit is then about
  // the size of the weights, and fits in 16 bits whenever they do. Where the scale comes after the sum, bf16
  // tokens could overflow that sum, so the codes are made smaller still.
  static constexpr int kLogUnit =
      Format::kHighestExponent + (kDType == DType::kBFloat16 && !kGrouped ? 20 : 0);
  static constexpr float kUnit = power_of_two(kLogUnit);

  __device__ static uint32_t weight_pair(const Codes& codes, int pair) {
    constexpr int kPerWindow = 16 / Format::kBits,
                  kMissingExponent = Wide::kExponentBits - Format::kExponentBits;
    const int first = first_of(pair), byte = first / kPerWindow * kPerWindow * Format::kBits / 8;
    const uint32_t windows = two_windows(codes, byte, byte + kDistance * Format::kBits / 8);
    const int to_top = 16 - Format::kBits - (first * Format::kBits - byte * 8),
              to_place = to_top - kMissingExponent;
    constexpr uint32_t kMagnitudes =
        ((Format::kSign - 1) << (16 - Format::kBits - kMissingExponent)) * 0x10001;
    const uint32_t magnitudes = (to_place < 0 ? windows >> -to_place : windows << to_place) & kMagnitudes;
    const uint32_t tiny =
        (windows << to_top & 0x80008000) | magnitudes;  // exact, but for the exponent's bias

    constexpr int kRebias = Wide::kBias - Format::kBias - kLogUnit;
    constexpr uint32_t kFactor = kRebias > -Wide::kBias
                                     ? (kRebias + Wide::kBias) << (15 - Wide::kExponentBits)
                                     : 1 << (14 - Wide::kExponentBits + kRebias + Wide::kBias);
    return Wide::multiply(tiny, kFactor * 0x10001);
  }

  __device__ static uint32_t token_pair(const Tokens& tokens, int pair) {
    const int first = first_of(pair);
    return __byte_perm(tokens.at[first / 2], tokens.at[(first + kDistance) / 2], first % 2 ? 0x7632 : 0x5410);
  }

 private:
  using Wide = Pairs<kDType>;

  // Between the two values of a pair: the fewest codes that fill whole windows.
  static constexpr int kDistance = 16 / (Format::kBits & -Format::kBits);

  __device__ static int first_of(int pair) { return pair / kDistance * 2 * kDistance + pair % kDistance; }

  // The 16 bits that start at each of two bytes.
  __device__ static uint32_t two_windows(const Codes& codes, int low, int high) {
    if (low % 4 == 0 && high == low + 2) return codes.words[low / 4];
    const auto word = [&](int byte) {
      return byte % 4 == 3 ? __funnelshift_r(codes.words[byte / 4], codes.words[byte / 4 + 1], 24)
                           : codes.words[byte / 4];
    };
    return __byte_perm(word(low), word(high), 0x5410 + 0x11 * (low % 4 % 3) + 0x1100 * (high % 4 % 3));
  }
};

}  // namespace narrowcast
