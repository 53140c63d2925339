// A stage of the ring in shared memory, and the copies that fill it. It holds a step along the depth of a
// tile: two runs for each slice of warps. Rows are padded so that the eight of a matrix fall on different
// banks.
#pragma once

#include <algorithm>
#include <bit>

#include "common/gemm.h"
#include "common/shared_memory.cuh"
#include "widening_gemm/token_tile.cuh"
#include "widening_gemm/widen.cuh"

namespace narrowcast {

constexpr int kWarpFeatures = 32, kWarpRuns = 2, kWarpDepth = kWarpRuns * kRun;
constexpr int kMostSharedBytes = 99 * 1024;  // of a block, on the cards that have least

template <typename TheWidening, int kWarps, int kTileFeatures, int kTileTokens>
struct Stage {
  using Widen = TheWidening;
  static constexpr int kBits = Widen::Format::kBits, kFeatures = kTileFeatures, kTokens = kTileTokens;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kSlices = kWarps / (kFeatures / kWarpFeatures), kDepth = kSlices * kWarpDepth;

  static constexpr int kCodeBytes = kDepth * kBits / 8, kCodePitch = kCodeBytes + 16;
  static constexpr int kTokenBytes = kDepth * 2, kTokenPitch = kTokenBytes + (kBits == 8 ? 32 : 16);
  static constexpr int kScalePitch = (kFeatures + 4) * sizeof(float);  // a row to each group along the depth

  static constexpr int kScalesAt = kFeatures * kCodePitch;
  static constexpr int kTokensAt = kScalesAt + (Widen::kScaled ? kDepth / kRun * kScalePitch : 0);
  static constexpr int kBytes = kTokensAt + kTokens * kTokenPitch,
                       kStages = std::min(kMostSharedBytes / kBytes, 4);

  // A lane's four rows of the MMAs are 8 apart. They hold neighbouring features, whose scales are one load.
  __device__ static int row_of(int feature) { return (feature & ~31) + feature % 4 * 8 + feature % 32 / 4; }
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

  // A row n below this thread's first is kept distance(n) bytes on from it.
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
  using Codes = RowCopier<Stage::kFeatures, Stage::kCodeBytes, Stage::kThreads>;
  using Tokens = RowCopier<Stage::kTokens, Stage::kTokenBytes, Stage::kThreads>;
  static constexpr int kLanes = Stage::kThreads / Stage::kFeatures;  // to a feature, for its scales

 public:
  __device__ StageLoader(const Gemm& gemm, const TokenTile& tile, int first_feature)
      : codes_(gemm.codes,
               int64_t(tile.group) * gemm.features + gemm.gate.row_of(first_feature + Codes::first_row()),
               gemm.features - first_feature, row_bytes(gemm), row_bytes(gemm) / 2 * gemm.gate.row_of(2),
               Stage::row_of(Codes::first_row()) * Stage::kCodePitch),
        tokens_(gemm.tokens, tile.first_token + Tokens::first_row(), tile.count, 2 * gemm.depth,
                2 * gemm.depth, Stage::kTokensAt + Tokens::first_row() * Stage::kTokenPitch),
        log_columns_(gemm.scale_layout.log_columns) {
    const int feature = first_feature + threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
    scales_ = gemm.scales_of(tile.group, feature) + lane;
    scale_target_ = Stage::kScalesAt + lane * Stage::kScalePitch + threadIdx.x / kLanes * sizeof(float);
    scales_in_step_ = ((Stage::kDepth - 1) >> log_columns_) + 1 - lane;
    scales_in_row_ = feature < gemm.features ? ((gemm.depth - 1) >> log_columns_) + 1 - lane : 0;
  }

  __device__ void load(uint32_t stage) {
    codes_.copy_step(stage, [](int row) { return Stage::row_of(row) * Stage::kCodePitch; });
    tokens_.copy_step(stage, [](int row) { return row * Stage::kTokenPitch; });
    if constexpr (Stage::Widen::kScaled) {
      const int first = column_ >> log_columns_, count = min(scales_in_step_, scales_in_row_ - first);
#pragma unroll
      for (int i = 0; i < Stage::kDepth / kRun; i += kLanes) {
        if (i < count) copy_4_bytes(stage + scale_target_ + i * Stage::kScalePitch, scales_ + first + i);
      }
      column_ += Stage::kDepth;
    }
    commit_copies();
  }

 private:
  __device__ static int row_bytes(const Gemm& gemm) { return gemm.depth / kRun * (kRun * Stage::kBits / 8); }

  Codes codes_;
  Tokens tokens_;
  const int log_columns_;
  const float* scales_;
  uint32_t scale_target_;
  int scales_in_step_, scales_in_row_;  // from this lane's first on
  int column_ = 0;
};

}  // namespace narrowcast
