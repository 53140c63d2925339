// One warp's pipeline of weights. It goes through the warp's columns of each tile in turn.
//
// On Hopper the TMA copies the codes, with a box that is as wide as a padded row. An SM's other loads return
// in order, so with cp.async an early start would hold up the kernel that is still running there.
#pragma once

#include <bit>

#include "common/ptx/tma.cuh"
#include "decode/gemv_tiles.cuh"

namespace narrowcast {

constexpr int kMaxStages = 4;
#if __CUDA_ARCH__ == 900
constexpr bool kUsesTma = true;
#else
constexpr bool kUsesTma = false;
#endif

template <typename Format>
struct GemvArguments {
  TensorMap codes[kMaxMatrices];
  Gemv gemv;
  GemvLayout<Format> layout;
};

template <typename Format>
class GemvLoader {
  using Layout = GemvLayout<Format>;
  static constexpr int kLanes = std::bit_ceil(Layout::kRowBytes / 16u);  // that copy a row with cp.async

 public:
  // `first_column` is K or more for a warp that has no work.
  __device__ GemvLoader(const GemvArguments<Format>& args, const BlockTiles& tiles, int expert,
                        int first_column, uint32_t stages, Barrier* landed)
      : args_(args),
        tiles_(tiles),
        expert_(expert),
        first_column_(first_column),
        stages_(stages),
        landed_(landed) {
    next_ = {first_column < args.gemv.k ? 0 : tiles.count, first_column};
  }

  // Scales go first, so that no load of the SM waits behind them while the codes are queued at the DRAM.
  __device__ void fill() {
    const int count = args_.gemv.tiling.stages;
    if constexpr (kUsesTma) {
      if (lane_id() < count) landed_[lane_id()].init(1);
      fence_barrier_init();
      __syncwarp();
    }
    const Place first = next_;
#pragma unroll 1
    for (int stage = 0; stage < count && next_.tile < tiles_.count; ++stage, advance()) load_scales(stage);
    next_ = first;
#pragma unroll 1
    for (int stage = 0; stage < count && next_.tile < tiles_.count; ++stage, advance()) load_codes(stage);
  }

  // The address of the next stage, once it is full. The copies of `fill` must have been waited for.
  __device__ uint32_t wait() const {
    const int count = args_.gemv.tiling.stages;
    if (count == 1) wait_for_copies<0>();
    if (count == 2) wait_for_copies<1>();
    if (count == 3) wait_for_copies<2>();
    if (count == kMaxStages) wait_for_copies<kMaxStages - 1>();
    if constexpr (kUsesTma) landed_[stage_].wait(parity_);
    __syncwarp();
    return address(stage_);
  }

  __device__ void refill() {
    __syncwarp();
    if (next_.tile < tiles_.count) {
      load_codes(stage_);
      load_scales(stage_);
      advance();
    }
    commit_copies();
    if (++stage_ == args_.gemv.tiling.stages) stage_ = 0, parity_ ^= 1;
  }

 private:
  struct Place {
    int tile, column;
  };

  __device__ uint32_t address(int stage) const { return stages_ + stage * args_.layout.stage_bytes; }

  __device__ void advance() {
    next_.column += args_.gemv.tiling.slices * kStageK;
    if (next_.column >= args_.gemv.k) next_ = {next_.tile + 1, first_column_};
  }

  // Columns past K become zeros. Rows past N hold anything, and their sums are dropped.
  __device__ void load_codes(int stage) const {
    const int lane = lane_id(), first_byte = next_.column / 8 * Format::kBits;
    if (kUsesTma && lane > 0) return;
    if constexpr (kUsesTma) landed_[stage].arrive_expecting(Layout::kScalesAt);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = args_.gemv.matrices[tiles_.matrix(half)];
      const int first_row = tiles_.first_row(half, next_.tile);
      const uint32_t target = address(stage) + half * kHalfTile * Layout::kRowPitch;
      if constexpr (kUsesTma) {
        args_.codes[tiles_.matrix(half)].load_2d(target, {first_byte / 4, expert_ * matrix.n + first_row},
                                                 landed_[stage], Eviction::kFirst);
      } else {
        const int row_bytes = args_.gemv.k / 8 * Format::kBits, in_row = lane % kLanes * 16;
        const bool is_inside = first_byte + in_row < row_bytes;
        const uint8_t* source =
            matrix.codes + int64_t(expert_) * matrix.n * row_bytes + (is_inside ? first_byte + in_row : 0);
#pragma unroll
        for (int i = 0; i < kHalfTile && in_row < Layout::kRowBytes; i += kWarpSize / kLanes) {
          const int row = i + lane / kLanes;
          copy_up_to_16_bytes(target + row * Layout::kRowPitch + in_row,
                              source + int64_t(min(first_row + row, matrix.n - 1)) * row_bytes,
                              is_inside * 16);
        }
      }
    }
  }

  // Past the end of a row, its last word is repeated.
  __device__ void load_scales(int stage) const {
    if constexpr (Format::kBits == 16) return;
    const ScaleLayout& layout = args_.gemv.scale_layout;
    const int lane = lane_id(), high = lane & kHalfTile, words = args_.layout.scale_words;
    const Matrix& matrix = args_.gemv.matrices[tiles_.matrix(high)];
    const int row = min(tiles_.first_row(high, next_.tile) + lane % kHalfTile, matrix.n - 1);
    const float* scales = matrix.scales + layout.row_offset(expert_, row);
    const int first = next_.column >> layout.log_columns, last = (args_.gemv.k - 1) >> layout.log_columns;
    const int extra = kIsCompact<Format> ? layout.zeros_word(next_.column) : last + 1;
    const uint32_t target = address(stage) + Layout::kScalesAt + lane % kTileN * sizeof(float);
#pragma unroll 1
    for (int i = lane / kTileN; i < words + Layout::kExtraWords; i += 2)
      copy_4_bytes(target + i * Layout::kScalePitch, scales + (i < words ? min(first + i, last) : extra));
  }

  const GemvArguments<Format>& args_;
  const BlockTiles& tiles_;
  const int expert_, first_column_;
  const uint32_t stages_;
  Barrier* const landed_;
  Place next_;
  int stage_ = 0, parity_ = 0;
};

}  // namespace narrowcast
