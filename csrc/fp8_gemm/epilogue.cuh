// Scales a warpgroup's sums, which are [features, tokens], and writes them as [tokens, features]: stmatrix
// transposes 64 tokens at a time into one of two buffers, and the TMA drains that while the next is filled,
// or the next tile multiplied.
#pragma once

#include "common/dtype.cuh"
#include "fp8_gemm/schedule.cuh"

namespace narrowcast {

constexpr int kStoreTokens = 64;

using StoreBuffers = uint8_t[2][kStoreTokens][TensorMap::kRowBytes];
using TokenScales = float[wgmma::kMaxColumns];

// A store must stop at the end of its group, but the TMA clips only at a tensor's edge. So the output is
// described as overlapping windows of 64 rows, window w ending before row w, and a box is slid over a
// window's edge until as many rows remain inside as are wanted.
struct RaggedOutput : TensorMap {
  explicit RaggedOutput(const Fp8Gemm& gemm, cuuint64_t row_bytes)
      : TensorMap(static_cast<char*>(gemm.output) - kStoreTokens * row_bytes, 2,
                  {cuuint64_t(gemm.features), kStoreTokens, cuuint64_t(gemm.rows) + 1},
                  {row_bytes, row_bytes}, kStoreTokens) {}

  __device__ void store_rows(const void* source, int first_feature, int first_row, int rows) const {
    store(source, {first_feature, kStoreTokens - rows, first_row + rows});
  }
};

class Epilogue {
 public:
  __device__ Epilogue(const Fp8Gemm& gemm, const RaggedOutput& output, StoreBuffers& buffers,
                      TokenScales& token_scales, int consumer)
      : gemm_(gemm), output_(output), buffers_(buffers), shared_scales_(token_scales), consumer_(consumer) {}

  // Called before the tile is multiplied, which hides the latency of these loads.
  __device__ void fetch(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread() + i * kWarpgroupSize;
      token_scales_[i] = token < tile.tokens ? __ldg(gemm_.token_scales + tile.first_token + token) : 0;
      const int feature = min(first_feature(tile) + warp() * 16 + lane_id() / 4 + i * 8, gemm_.features - 1);
      const int64_t index = int64_t(tile.group) * gemm_.features + feature;
      weight_scales_[i] = __ldg(gemm_.weight_scales + index);
      bias_bits_[i] = gemm_.bias ? __ldg(static_cast<const uint16_t*>(gemm_.bias) + index) : 0;
    }
  }

  template <DType kDType>
  __device__ void store(const Tile& tile, const wgmma::Sums& sums) {
    const float2 bias = unpack_pair(kDType, bias_bits_[0] | bias_bits_[1] << 16);
    shared_scales_[thread()] = token_scales_[0];
    shared_scales_[thread() + kWarpgroupSize] = token_scales_[1];
#pragma unroll
    for (int first = 0; first < wgmma::kMaxColumns; first += kStoreTokens) {
      if (first >= tile.tokens) break;
      if (thread() == 0) wait_for_store_reads<1>();
      sync_warpgroup(consumer_);
      float2 token_scales[kStoreTokens / 8];
#pragma unroll
      for (int j = 0; j < kStoreTokens / 8; ++j) {
        token_scales[j] = reinterpret_cast<const float2*>(shared_scales_ + first + j * 8)[lane_id() % 4];
      }
#pragma unroll
      for (int token = 0; token < kStoreTokens; token += 16) {
        uint32_t matrices[4];
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          const float* pair = sums + (first + token) / 2 + 2 * m;
          const float2 scales = token_scales[token / 8 + m / 2];
          const float scale = weight_scales_[m % 2], shift = m % 2 ? bias.y : bias.x;
          matrices[m] = pack_pair(kDType, fmaf(pair[0], scales.x * scale, shift),
                                  fmaf(pair[1], scales.y * scale, shift));
        }
        const int row = token + lane_id() / 16 * 8 + lane_id() % 8, piece = warp() * 2 + lane_id() / 8 % 2;
        store_matrices_transposed(&buffers_[buffer_][row][(piece ^ lane_id() % 8) * 16], matrices);
      }
      fence_shared_for_tma();
      sync_warpgroup(consumer_);
      if (thread() == 0) {
        output_.store_rows(buffers_[buffer_], first_feature(tile), tile.first_token + first,
                           min(tile.tokens - first, kStoreTokens));
      }
      buffer_ ^= 1;
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish() const {
    if (thread() == 0) wait_for_store_reads<0>();
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroupSize; }
  __device__ static int warp() { return thread() / kWarpSize; }
  __device__ int first_feature(const Tile& tile) const {
    return tile.first_feature + consumer_ * wgmma::kRows;
  }

  const Fp8Gemm& gemm_;
  const RaggedOutput& output_;
  StoreBuffers& buffers_;
  TokenScales& shared_scales_;
  const int consumer_;
  int buffer_ = 0;
  float token_scales_[2], weight_scales_[2];
  uint32_t bias_bits_[2];
};

}  // namespace narrowcast
