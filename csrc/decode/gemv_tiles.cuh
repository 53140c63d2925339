// What a block of the decode GEMM takes, and how it lays that out in shared memory.
#pragma once

#include <algorithm>

#include "common/formats.cuh"
#include "common/launch.cuh"
#include "decode/decode.h"

namespace narrowcast {

constexpr int kTileN = 16, kHalfTile = 8, kTileM = 8, kStageK = 256;

// The format of weights that are not quantized.
template <DType kType>
struct Unquantized {
  static constexpr int kBits = 16;
  static constexpr DType kDType = kType;
};

// Whether a tile is eight gates and their eight ups, which are stored apart. Any other is 16 adjacent rows.
NC_ANYWHERE inline bool has_split_tiles(const Gemv& gemv) {
  return gemv.activation.up_offset && (gemv.count == 2 || gemv.activation.up_offset > 1);
}

// A block's tiles, which are adjacent in one matrix, or in a gate's and an up's.
struct BlockTiles {
  int matrices[2], first_rows[2];  // of each half of the first tile
  int step, count;                 // in rows, and in tiles
  int first_output, end_output;

  __device__ BlockTiles(const Gemv& gemv, int index) {
    const int most = gemv.tiling.tiles, is_gated = gemv.activation.up_offset > 0;
    int matrix = 0, before = 0, rows = gemv.output_n;
    step = has_split_tiles(gemv) ? kHalfTile : kTileN;
    if (step == kTileN) {
      for (; index * most * kTileN >= gemv.matrices[matrix].n; before += gemv.matrices[matrix++].n)
        index -= small_quotient(gemv.matrices[matrix].n - 1, most * kTileN) + 1;
      rows = gemv.matrices[matrix].n;
    }
    const int row = index * most * step, halved = is_gated && step == kTileN;
    matrices[0] = matrix, matrices[1] = step == kTileN ? matrix : gemv.count - 1;
    first_rows[0] = row;
    first_rows[1] = row + (step == kTileN ? kHalfTile : gemv.count == 1 ? gemv.activation.up_offset : 0);
    count = min(most, ((rows - row - 1) >> (step == kTileN ? 4 : 3)) + 1);
    first_output = before + (row >> halved), end_output = before + (rows >> halved);
  }

  __device__ int matrix(bool high) const { return high ? matrices[1] : matrices[0]; }
  __device__ int first_row(bool high, int tile) const {
    return (high ? first_rows[1] : first_rows[0]) + tile * step;
  }
};

// In bytes. ops/decode/tiling.py fits a tiling into shared memory by the same sums.
//
// A stage is 256 columns of a tile, and their scales. Its rows are padded so that the eight of an ldmatrix
// fall on different banks. A warp has its stages, and then its columns of the tokens and of the norm's
// weight.
template <typename Format>
struct GemvLayout {
  static constexpr int kRowBytes = kStageK * Format::kBits / 8, kRowPitch = kRowBytes + 16;
  static constexpr int kScalesAt = kTileN * kRowPitch, kScalePitch = kTileN * sizeof(float);
  static constexpr int kTokenBytes = 2 * kStageK, kTokenPitch = kTokenBytes + (Format::kBits == 8 ? 32 : 16);
  // After a row's scales comes its global scale, or a word of zero points.
  static constexpr int kExtraWords = kHasGlobalScale<Format> || kIsCompact<Format>;
  static constexpr int kSumsPitch = (kTileN + 4) * sizeof(float);

  int scale_words, stage_bytes;
  int token_rows, tokens_at, warp_bytes;  // a row for each token and the norm, in each step along K
  int sums_at, part_bytes, sums_bytes;    // a part for each warp, and for each slot's addends
  int squares_at, barriers_at, bytes;

  GemvLayout(const Gemv& gemv) {
    const int slices = gemv.tiling.slices, stages = gemv.tiling.stages, m = gemv.tiling.tokens;
    const int slots = gemv.routing.per_output;
    scale_words = Format::kBits == 16 ? 0 : ((kStageK - 1) >> gemv.scale_layout.log_columns) + 1;
    stage_bytes = round_up(kScalesAt + (scale_words + kExtraWords) * kScalePitch, 128);
    token_rows = m + bool(gemv.norm.weight), tokens_at = stages * stage_bytes;
    warp_bytes = round_up(tokens_at + ceil_div(gemv.k, slices * kStageK) * token_rows * kTokenPitch, 128);
    sums_at = slots * slices * warp_bytes, part_bytes = m * kSumsPitch;
    sums_bytes = slots * (slices + gemv.has_addends) * part_bytes;
    squares_at = sums_at + std::min(gemv.tiling.tiles, 2) * sums_bytes;
    barriers_at = squares_at + slots * slices * kTileM * sizeof(float);
    bytes = barriers_at + slots * slices * stages * sizeof(uint64_t);
  }
};

}  // namespace narrowcast
