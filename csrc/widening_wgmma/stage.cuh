// A stage of the ring in shared memory: a step of 128 along the depth of a tile. It holds each consumer's
// codes and scales, and then the tokens, as two halves of 64.
#pragma once

#include "common/gemm.h"
#include "widening_gemm/widen.cuh"
#include "widening_wgmma/instruction.cuh"

namespace narrowcast {

constexpr int kStepRuns = 4, kStep = kStepRuns * kRun;
constexpr int kHalfStep = TensorMap::kRowBytes / 2;  // tokens' values in a row of shared memory
constexpr int kWarpRows = 16;
constexpr int kPageWords = 4, kPageBytes = kPageWords * sizeof(float);

// Tiles of up to this many tokens have a kernel of their own, with registers to widen a whole step at once.
constexpr int kThinTokens = 64;

// At which a tile is multiplied. The kernel for thick tiles saves on code where they turn out thin.
template <int kMostTokens>
__host__ __device__ constexpr int width_for(int tokens) {
  return kMostTokens > kThinTokens && tokens <= kThinTokens ? round_up(tokens, 32)
                                                            : round_up(tokens, wgmma::kColumnStep);
}

// A lane holds rows g and g + 8 of its warp's 16. It takes neighbouring features for them, which it can store
// together. From g = 4 on they are swapped, so that the eight g fall on different banks.
__device__ inline int feature_in_warp(int g, int row) { return 2 * g + (row ^ g / 4); }

// One consumer's part of a stage.
template <typename Widen>
struct StagedWeights {
  static constexpr int kRowBytes = kStep * Widen::Format::kBits / 8, kCodeBytes = wgmma::kRows * kRowBytes;
  // Scales come a page at a time: four words of each feature. A stage has one only if it is the first to need
  // it.
  static constexpr int kScaleBytes = Widen::kScaled ? wgmma::kRows * kPageBytes : 0;
  static constexpr int kBytes = kCodeBytes + kScaleBytes;
};

// Whether `step` needs other scales than the one before it.
__device__ inline bool starts_page(int step, const ScaleLayout& layout) {
  return (step * kStep / kPageWords & ((1 << layout.log_columns) - 1)) == 0;
}

// Starts the copies of one consumer's page of scales.
__device__ inline void load_page(const Gemm& gemm, int group, int first_feature, int step, uint32_t page) {
  const ScaleLayout& layout = gemm.scale_layout;
  const int first = (step * kStep >> layout.log_columns) & -kPageWords;
  const auto row = [&](int i) { return gemm.scales_of(group, min(first_feature + i, gemm.features - 1)); };
  if (layout.row_stride > 0 &&
      (layout.row_stride * sizeof(float) | uintptr_t(gemm.scales)) % kPageBytes == 0) {
#pragma unroll
    for (int i = 0; i < wgmma::kRows; i += kWarpSize)
      copy_16_bytes<128>(page + (i + lane_id()) * kPageBytes, row(i + lane_id()) + first);
    return;
  }
  // Past the end of a row the codes meet zero tokens, and any finite scale will do.
  const int column = min(first + lane_id() % kPageWords, (gemm.depth - 1) >> layout.log_columns);
#pragma unroll 1
  for (int i = lane_id(); i < wgmma::kRows * kPageWords; i += kWarpSize) {
    copy_4_bytes(page + i * sizeof(float), row(i / kPageWords) + column);
  }
}

// Reads a lane's share of StagedWeights, and widens it.
template <typename Widen>
class WeightReader {
  using Format = Widen::Format;
  using Staged = StagedWeights<Widen>;

 public:
  __device__ explicit WeightReader(int warp) {
    // FP8 is read a pair at a time. For the others, a lane names a row of a matrix: [run][row].
    const int lane = lane_id(), own = warp / 4 * Staged::kBytes, first = warp % 4 * kWarpRows;
    const int feature =
        Format::kBits == 8 ? feature_in_warp(lane / 4, 0) : feature_in_warp(lane % 8, lane / 8 % 2);
    const int column = Format::kBits == 8 ? lane % 4 * 2 : lane / 16 * 16;
    codes_ = own + TensorMap::swizzled((first + feature) * Staged::kRowBytes + column, Staged::kRowBytes);
    scales_ = own + Staged::kCodeBytes + (first + feature_in_warp(lane / 4, 0)) * kPageBytes +
              lane % 4 * sizeof(float);
  }

  // A quad keeps its two rows' page, a word to a lane.
  __device__ void read_page(uint32_t stage) {
    const float first = load_shared<float>(stage + scales_),
                second = load_shared<float>(stage + (scales_ ^ kPageBytes));
    page_ = Widen::prepare(first, second, false);
    low_page_ = Widen::prepare(first, second, true);
  }

  // Hands each lane of a quad the scales of the run with its number.
  __device__ void begin_step(int step, const ScaleLayout& layout) {
    const int column = step * kStep + lane_id() % kStepRuns * kRun;
    step_ = from_lane(page_, column >> layout.log_columns);
    if constexpr (Widen::kShortScales) {
      const auto low = from_lane(low_page_, column >> layout.log_columns);
      if (~column & layout.half_columns) step_ = low;
    }
  }

  // The operands of the two multiplies of a run, which are taken in order.
  __device__ void widen_run(uint32_t stage, int run, uint32_t (&operands)[2][4]) {
    if (Format::kBits < 8 && run % 2 == 0) {
      const uint32_t row = Format::kBits == 4 ? (stage + codes_) ^ run * 16 : stage + codes_ + run * 24;
      load_matrices(row, first_bytes_);
      if constexpr (Format::kBits == 6) load_matrices(row + 32, third_bytes_);
    }
    const auto scales = from_lane(step_, run);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, row = i % 2;
      CodePair codes;
      if constexpr (Format::kBits == 8) {
        // The other row and the later pieces differ in bits that the swizzle only flips.
        const uint32_t flips =
            TensorMap::swizzled(row * Staged::kRowBytes, Staged::kRowBytes) ^ (2 * run + j / 2) * 16;
        codes = Widen::spread(load_shared<uint16_t>(((stage + codes_) ^ flips) + j % 2 * 8));
      } else {
        codes = Strands<Format>{first_bytes_[run % 2 * 2 + row], third_bytes_[row], run % 2}.pair(j);
      }
      operands[j / 2][i % 4] = Widen::widen(codes, scales, row);
      asm volatile("" : "+r"(operands[j / 2][i % 4]));  // or the compiler sinks this among the multiplies
    }
  }

 private:
  __device__ static Widen::Scales from_lane(Widen::Scales scales, int lane) {
    if constexpr (Widen::kScaled) scales.factors = __shfl_sync(kWholeWarp, scales.factors, lane, 4);
    if constexpr (kHasZeroPoint<Format>) scales.zeros = __shfl_sync(kWholeWarp, scales.zeros, lane, 4);
    return scales;
  }

  uint32_t codes_, scales_;  // from the start of a stage
  uint32_t first_bytes_[4], third_bytes_[2];
  Widen::Scales page_{}, low_page_{}, step_{};
};

}  // namespace narrowcast
