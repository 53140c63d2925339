// A stage of the pipeline in shared memory, and the copies that fill it. It holds a step along a tile's K:
// two runs of codes for each slice of warps. Rows are padded so that the eight of an ldmatrix fall on
// different banks.
#pragma once

#include <algorithm>
#include <bit>

#include "common/dequant.cuh"
#include "common/ptx/memory.cuh"
#include "gemm/gemm.h"
#include "gemm/weight_only_sm80/row_tile.cuh"

namespace narrowcast {

constexpr int kWarpN = 32, kWarpRuns = 2, kWarpK = kWarpRuns * kRun;
constexpr int kMaxSharedBytes = 99 * 1024;  // of a block, on the cards that have least

template <typename TheDequant, int kWarps, int kN, int kM>
struct Stage {
  using Dequant = TheDequant;
  static constexpr int kBits = Dequant::Format::kBits, kTileN = kN, kTileM = kM;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kSlices = kWarps / (kTileN / kWarpN), kStageK = kSlices * kWarpK;

  static constexpr int kCodeBytes = kStageK * kBits / 8, kCodePitch = kCodeBytes + 16;
  static constexpr int kTokenBytes = kStageK * 2, kTokenPitch = kTokenBytes + (kBits == 8 ? 32 : 16);
  static constexpr int kScalePitch = (kTileN + 4) * sizeof(float);  // a row for each scale along K

  static constexpr int kScalesAt = kTileN * kCodePitch;
  static constexpr int kZerosAt = kScalesAt + kSlices * kScalePitch;  // CompactInt4 has half as many words
  static constexpr int kTokensAt = kScalesAt + (Dequant::kScaled ? kStageK / kRun * kScalePitch : 0);
  static constexpr int kBytes = kTokensAt + kTileM * kTokenPitch,
                       kStages = std::min(kMaxSharedBytes / kBytes, 4);

  // Whether the loop's addresses are kept in registers. The compiler would work INT4's out again at each
  // step.
  static constexpr bool kHoldsAddresses = kHasZeroPoint<typename Dequant::Format> && kTileM <= 16;

  // A lane's four rows of the MMAs are 8 apart. They hold neighbouring channels, whose scales are one load.
  __device__ static int row_of(int n) { return (n & ~31) + n % 4 * 8 + n % 32 / 4; }
};

// Copies kBytes more of each of kRows rows at every step. At least eight lanes share a row, since the less of
// a cache line one copy takes, the longer it holds up shared memory.
template <int kRows, int kBytes, int kThreads>
class RowCopier {
  static constexpr int kLanes = std::max(kThreads / kRows, std::min<int>(std::bit_ceil(kBytes / 16u), 8));

 public:
  __device__ static int first_row() { return threadIdx.x / kLanes; }

  // This thread starts at `row` of the matrix. Its rows are an even number n apart, and n x pitch bytes.
  __device__ RowCopier(const void* matrix, int64_t row, int rows, int row_bytes, int pitch,
                       uint32_t first_target)
      : source_(static_cast<const char*>(matrix) + row * row_bytes + column()),
        target_(first_target + column()),
        pitch_(pitch),
        rows_(rows - first_row()),
        bytes_left_(row_bytes - column()) {}

  // The row that is n below this thread's first is stored distance(n) bytes after it.
  template <typename Distance>
  __device__ void copy_step(uint32_t stage, Distance distance) {
    const int bytes = kBytes % (16 * kLanes) ? min(bytes_left_, kBytes - column()) : bytes_left_;
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / kLanes) {
#pragma unroll
      for (int offset = 0; offset < kBytes; offset += 16 * kLanes) {
        if (row < rows_ && offset < bytes) {
          copy_16_bytes<256>(stage + target_ + distance(row) + offset,
                             source_ + int64_t(row) * pitch_ + offset);
        }
      }
    }
    source_ += kBytes;
    bytes_left_ -= kBytes;
  }

 private:
  __device__ static int column() { return threadIdx.x % kLanes * 16; }

  const char* source_;
  const uint32_t target_;
  const int pitch_, rows_;
  int bytes_left_;
};

// Fills a stage with the tile's next step at each call. What lies outside the matrices is left as it was.
template <typename Stage>
class StageLoader {
  using Codes = RowCopier<Stage::kTileN, Stage::kCodeBytes, Stage::kThreads>;
  using Tokens = RowCopier<Stage::kTileM, Stage::kTokenBytes, Stage::kThreads>;
  static constexpr int kLanes = Stage::kThreads / Stage::kTileN;  // to a channel, for its scales
  static constexpr bool kCompact = kIsCompact<typename Stage::Dequant::Format>;

 public:
  __device__ StageLoader(const Gemm& gemm, const RowTile& tile, int first_n)
      : codes_(gemm.codes,
               int64_t(tile.group) * gemm.n + gemm.activation.row_of(first_n + Codes::first_row()),
               gemm.n - first_n, row_bytes(gemm), row_bytes(gemm) / 2 * gemm.activation.row_of(2),
               Stage::row_of(Codes::first_row()) * Stage::kCodePitch),
        tokens_(gemm.tokens, tile.first_token + Tokens::first_row(), tile.m, 2 * gemm.k, 2 * gemm.k,
                Stage::kTokensAt + Tokens::first_row() * Stage::kTokenPitch),
        log_columns_(gemm.scale_layout.log_columns),
        zeros_at_(gemm.scale_layout.zeros_at) {
    const int n = first_n + threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
    scales_ = gemm.scales_of(tile.group, n) + lane;
    scale_target_ = Stage::kScalesAt + lane * Stage::kScalePitch + threadIdx.x / kLanes * sizeof(float);
    scales_in_step_ = ((Stage::kStageK - 1) >> log_columns_) + 1 - lane;
    scales_in_row_ = n < gemm.n ? ((gemm.k - 1) >> log_columns_) + 1 - lane : 0;
    const bool loads_zeros = zeros_at_ && n < gemm.n && lane <= (Stage::kStageK - 1) >> (log_columns_ + 2);
    zeros_in_row_ = loads_zeros ? ceil_div(zeros_at_, 4) - lane : 0;
    if constexpr (Stage::kHoldsAddresses) {
      scales_ = reinterpret_cast<const float*>(in_register(uint64_t(scales_)));
      scale_target_ = in_register(scale_target_), scales_in_row_ = in_register(scales_in_row_);
    }
  }

  __device__ void load(uint32_t stage) {
    codes_.copy_step(stage, [](int row) { return Stage::row_of(row) * Stage::kCodePitch; });
    tokens_.copy_step(stage, [](int row) { return row * Stage::kTokenPitch; });
    if constexpr (kHasGlobalScale<typename Stage::Dequant::Format>) {  // a word for each slice
#pragma unroll
      for (int i = 0; i < Stage::kSlices; i += kLanes) {
        if (i < min(scales_in_step_, scales_in_row_))
          copy_4_bytes(stage + scale_target_ + i * Stage::kScalePitch, scales_ + i);
      }
      scales_ += Stage::kSlices, scales_in_row_ -= Stage::kSlices;
    } else if constexpr (Stage::Dequant::kScaled) {
      const int first = column_ >> log_columns_, count = min(scales_in_step_, scales_in_row_ - first);
#pragma unroll
      for (int i = 0; i < Stage::kStageK / kRun >> kCompact; i += kLanes) {
        if (i < count) copy_4_bytes(stage + scale_target_ + i * Stage::kScalePitch, scales_ + first + i);
      }
      if (kCompact && first >> 2 < zeros_in_row_)
        copy_4_bytes(stage + scale_target_ + Stage::kZerosAt - Stage::kScalesAt,
                     scales_ + zeros_at_ + (first >> 2));
      column_ += Stage::kStageK;
    }
    commit_copies();
  }

 private:
  __device__ static int row_bytes(const Gemm& gemm) { return gemm.k / kRun * (kRun * Stage::kBits / 8); }

  Codes codes_;
  Tokens tokens_;
  const int log_columns_, zeros_at_;
  const float* scales_;
  uint32_t scale_target_;
  int scales_in_step_, scales_in_row_, zeros_in_row_;  // from this lane's first on
  int column_ = 0;
};

}  // namespace narrowcast
