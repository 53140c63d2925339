// A stage of the ring in shared memory: a step of 128 along the depth of a tile. It holds each consumer's codes
// and scales, and then the tokens, as two halves of 64.
#pragma once

#include "widening_gemm/problem.h"
#include "widening_gemm/widen.cuh"
#include "widening_wgmma/instruction.cuh"

namespace narrowcast {

constexpr int kStepRuns = 4, kStep = kStepRuns * kRun;
constexpr int kHalfStep = TensorMap::kRowBytes / 2;  // tokens' values in a row of shared memory
constexpr int kWarpRows = 16;

// A lane holds rows g and g + 8 of its warp's 16. It takes neighbouring features for them, which it can store
// together. From g = 4 on they are swapped, so that the eight g fall on different banks.
__device__ inline int feature_in_warp(int g, int row) { return 2 * g + (row ^ g / 4); }

// One consumer's part of a stage.
template <typename Widen>
struct StagedWeights {
  static constexpr int kRowBytes = kStep * Widen::Format::kBits / 8, kCodeBytes = wgmma::kRows * kRowBytes;
  // Whatever the group size, there is a scale for each run: [lanes' g][run][row].
  static constexpr int kScaleBytes = Widen::kScaled ? wgmma::kRows * kStepRuns * sizeof(float) : 0;
  static constexpr int kBytes = kCodeBytes + kScaleBytes;
};

template <typename T>
__device__ T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Reads a lane's share of StagedWeights, and widens it.
template <typename Widen>
class WeightReader {
  using Format = Widen::Format;
  using Staged = StagedWeights<Widen>;

 public:
  // A half step's codes: [run][row]
  struct Half {
    uint32_t first_bytes[2][2], third_bytes[2];
  };

  __device__ explicit WeightReader(int warp) {
    // FP8 is read a pair at a time. For the others, a lane names one row of one of ldmatrix's four matrices.
    const int lane = lane_id(), own = warp / 4 * Staged::kBytes;
    const int feature = Format::kBits == 8 ? feature_in_warp(lane / 4, 0) : feature_in_warp(lane % 8, lane / 8 % 2);
    const int column = Format::kBits == 8 ? lane % 4 * 2 : lane / 16 * 16;
    codes_ = own + TensorMap::swizzled((warp % 4 * kWarpRows + feature) * Staged::kRowBytes + column, Staged::kRowBytes);
    scales_ = own + Staged::kCodeBytes + (warp % 4 * 8 + lane / 4) * kStepRuns * sizeof(float2);
  }

  __device__ Half read_half(uint32_t stage, int half) const {
    Half codes{};
    if constexpr (Format::kBits < 8) {
      const uint32_t row = Format::kBits == 4 ? (stage + codes_) ^ half * 32 : stage + codes_ + half * 48;
      auto& [a, b] = codes.first_bytes;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[0]), "=r"(a[1]), "=r"(b[0]), "=r"(b[1]) : "r"(row) : "memory");
      if constexpr (Format::kBits == 6) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(codes.third_bytes[0]), "=r"(codes.third_bytes[1]) : "r"(row + 32) : "memory");
      }
    }
    return codes;
  }

  // The operands of multiply `k` of the step's eight.
  __device__ void widen(uint32_t stage, const Half& half, int k, uint32_t (&operands)[4]) const {
    const int run = k / 2;
    typename Widen::Scales scales;
    if constexpr (Widen::kScaled) {
      const auto stored = load_shared<float2>(stage + scales_ + run * sizeof(float2));
      scales = Widen::prepare(stored.x, stored.y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int j = k % 2 * 2 + i / 2, row = i % 2;
      CodePair codes;
      if constexpr (Format::kBits == 8) {
        // The other row and the later pieces differ in bits that the swizzle only flips.
        const uint32_t piece = (stage + codes_) ^ (TensorMap::swizzled(row * Staged::kRowBytes, Staged::kRowBytes) ^ k * 16);
        codes = Widen::spread(load_shared<uint16_t>(piece + j % 2 * 8));
      } else {
        codes = Strands<Format>{half.first_bytes[run % 2][row], half.third_bytes[row], run % 2}.pair(j);
      }
      operands[i] = Widen::widen(codes, scales, row);
    }
  }

 private:
  uint32_t codes_, scales_;  // from the start of a stage
};

// Fills one consumer's scales in each stage of a tile. Each copy of the warp takes eight features.
template <typename Widen>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const WideningGemm& gemm, int group, int first_feature) {
    const ScaleLayout& layout = gemm.scale_layout;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      rows_[i] = gemm.scales + layout.of_row(group, min(first_feature + 8 * i + lane_id() / 4, gemm.features - 1));
    }
  }

  // `column` is that of the scale of run lane % 4.
  __device__ void load(uint8_t* staged, int column) const {
    float* table = reinterpret_cast<float*>(staged + StagedWeights<Widen>::kCodeBytes);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = (lane_id() / 4 ^ i) % 2;
      copy_word(table + i * kWarpSize + (lane_id() / 8 * kStepRuns + lane_id() % 4) * 2 + row, rows_[i] + column);
    }
  }

 private:
  static constexpr int kCopies = wgmma::kRows * kStepRuns / kWarpSize;

  const float* rows_[kCopies];
};

}  // namespace narrowcast
