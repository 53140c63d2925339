// A stage of the pipeline in shared memory: a step of 128 along a tile's K. It holds each consumer's codes
// and scales, and then the tokens, as two halves of 64.
#pragma once

#include "common/dequant.cuh"
#include "common/ptx/wgmma_rs.cuh"
#include "gemm/scale_chunk.cuh"

namespace narrowcast {

constexpr int kStepRuns = 4, kStep = kStepRuns * kRun;
constexpr int kHalfStep = TensorMap::kRowBytes / 2;  // tokens' values in a row of shared memory
constexpr int kWarpRows = 16;

// Tiles of up to this many tokens have a kernel of their own, with registers to dequantize a whole step at
// once.
constexpr int kSmallTileM = 64;

// The wgmma width for a tile of `tokens`. The kernel for large tiles has fewer small widths, to save code,
// and in NVFP4, whose loop is longer, fewer large ones.
template <typename Dequant, int kMaxTileM>
__host__ __device__ constexpr int width_for(int tokens) {
  const bool is_coarse = tokens <= kSmallTileM || kHasGlobalScale<typename Dequant::Format>;
  return kMaxTileM > kSmallTileM && is_coarse ? round_up(tokens, 32) : round_up(tokens, wgmma::kColumnStep);
}

// A lane holds rows g and g + 8 of its warp's 16. It takes neighbouring channels for them, which it can store
// together. From g = 4 on they are swapped, so that the eight g fall on different banks.
__device__ inline int n_in_warp(int g, int row) { return 2 * g + (row ^ g / 4); }

// One consumer's part of a stage.
template <typename Dequant>
struct StagedWeights {
  static constexpr int kRowBytes = kStep * Dequant::Format::kBits / 8, kCodeBytes = wgmma::kRows * kRowBytes;
  static constexpr int kChunkBytes =
      kHasGlobalScale<typename Dequant::Format> ? kNvfp4ChunkBytes : kScaleChunkBytes;
  static constexpr int kScaleBytes = Dequant::kScaled ? wgmma::kRows * kChunkBytes : 0;
  static constexpr int kZerosAt = kCodeBytes + kScaleBytes;
  static constexpr int kBytes = kZerosAt + (kIsCompact<typename Dequant::Format> ? kScaleBytes : 0);
};

// Reads a lane's share of StagedWeights, and dequantizes it.
template <typename Dequant>
class WeightReader {
  using Format = Dequant::Format;
  using Staged = StagedWeights<Dequant>;
  static constexpr bool kIsNvfp4 = kHasGlobalScale<Format>;

 public:
  __device__ explicit WeightReader(int warp) {
    // FP8 is read a pair at a time. For the others, a lane names a row of a matrix: [run][row].
    const int lane = lane_id(), own = warp / 4 * Staged::kBytes, first = warp % 4 * kWarpRows;
    const int n = Format::kBits == 8 ? n_in_warp(lane / 4, 0) : n_in_warp(lane % 8, lane / 8 % 2);
    const int column = Format::kBits == 8 ? lane % 4 * 2 : lane / 16 * 16;
    codes_ = own + TensorMap::swizzled((first + n) * Staged::kRowBytes + column, Staged::kRowBytes);
    scales_ = own + Staged::kCodeBytes + (first + n_in_warp(lane / 4, 0)) * Staged::kChunkBytes +
              lane % 4 * sizeof(float);
    zeros_ = own + Staged::kZerosAt + (first + n_in_warp(lane / 4, 0)) * kScaleChunkBytes + lane % 4;
  }

  // A copy for the tile whose warp starts at channel `first_n`.
  __device__ WeightReader for_tile(const Gemm& gemm, int group, int first_n) const {
    WeightReader reader = *this;
    if constexpr (kIsNvfp4) {
      const int n = first_n + n_in_warp(lane_id() / 4, 0);
      reader.scales_ += offset_in_nvfp4_chunk(gemm, group, n);
      reader.other_scales_ = (scales_ ^ kNvfp4ChunkBytes) + offset_in_nvfp4_chunk(gemm, group, n ^ 1);
    }
    return reader;
  }

  // A quad keeps its two rows' chunk of scales, a word to a lane.
  __device__ void read_scale_chunk(uint32_t stage, int step, const ScaleLayout& layout) {
    const float first = load_shared<float>(stage + scales_),
                second = load_shared<float>(stage + (kIsNvfp4 ? other_scales_ : scales_ ^ kScaleChunkBytes));
    if constexpr (kIsNvfp4) {
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) chunk_[byte] = Dequant::prepare_e4m3(first, second, byte);
    } else if constexpr (kIsCompact<Format>) {
      uint32_t words[] = {__float_as_uint(first), __float_as_uint(second)};
      Dequant::convert_scales(words, layout.is_fp16);
      uint32_t zeros = SymmetricInt4::kZero * 0x110011;
      if (layout.zeros_at) {
        const uint32_t chunk = stage + offset_in_zeros_chunk(step * kStep, layout);
        zeros = load_shared<uint8_t>(chunk + zeros_) |
                load_shared<uint8_t>(chunk + (zeros_ ^ kScaleChunkBytes)) << 16;
      }
      chunk_[0] = Dequant::prepare_compact(words[0], words[1], zeros, false);
      chunk_[1] = Dequant::prepare_compact(words[0], words[1], zeros, true);
    } else {
      chunk_[0] = Dequant::prepare(first, second, false);
      chunk_[1] = Dequant::prepare(first, second, true);
    }
  }

  // Hands each lane of a quad the scales of the run with its number. NVFP4's stay where they are.
  __device__ void begin_step(int step, const ScaleLayout& layout) {
    if constexpr (kIsNvfp4) {
      first_word_ = 2 * step;
      return;
    }
    const int column = step * kStep + lane_id() % kStepRuns * kRun;
    step_ = Dequant::from_lane(chunk_[0], column >> layout.log_columns);
    if constexpr (Dequant::kBf16Scales || kIsCompact<Format>) {
      const auto low = Dequant::from_lane(chunk_[1], column >> layout.log_columns);
      if (~column & layout.half_columns) step_ = low;
    }
  }

  // Makes the operands of a run's two wgmmas. Runs must be taken in order.
  __device__ void dequantize_run(uint32_t stage, int run, uint32_t (&operands)[2][4]) {
    if (Format::kBits < 8 && run % 2 == 0) {
      const uint32_t row = Format::kBits == 4 ? (stage + codes_) ^ run * 16 : stage + codes_ + run * 24;
      load_matrices(row, first_bytes_);
      if constexpr (Format::kBits == 6) load_matrices(row + 32, third_bytes_);
    }
    typename Dequant::Scales scales;
    if constexpr (!kIsNvfp4) scales = Dequant::from_lane(step_, run);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, row = i % 2;
      if (kIsNvfp4 && i % 4 == 0)
        scales = Dequant::from_lane(chunk_[run % 2 * 2 + j / 2], first_word_ + run / 2);
      CodePair codes;
      if constexpr (Format::kBits == 8) {
        // The other row and the later pieces differ in bits that the swizzle only flips.
        const uint32_t flips =
            TensorMap::swizzled(row * Staged::kRowBytes, Staged::kRowBytes) ^ (2 * run + j / 2) * 16;
        codes = Dequant::unpack_fp8(load_shared<uint16_t>(((stage + codes_) ^ flips) + j % 2 * 8));
      } else {
        codes = Strands<Format>{first_bytes_[run % 2 * 2 + row], third_bytes_[row], run % 2}.pair(j);
      }
      operands[j / 2][i % 4] = Dequant::convert(codes, scales, row);
      asm volatile("" : "+r"(operands[j / 2][i % 4]));  // or the compiler sinks this among the multiplies
    }
  }

 private:
  uint32_t codes_, scales_, other_scales_, zeros_;  // from the start of a stage
  uint32_t first_bytes_[4], third_bytes_[2];
  Dequant::Scales
      chunk_[4]{};  // from this lane's word: whole or its high half, and its low half; or its bytes
  Dequant::Scales step_{};
  int first_word_;  // of the step's two, in NVFP4
};

}  // namespace narrowcast
