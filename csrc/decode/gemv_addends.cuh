// What the decode GEMM adds after the norm's divisor: the bias, and LoRA's B times the product with its A.
#pragma once

#include "common/dtype.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/mma.cuh"
#include "decode/gemv_tiles.cuh"

namespace narrowcast {

// Those of row lane / 4 in a half of a tile.
class RowAddends {
 public:
  __device__ RowAddends(const Gemv& gemv, const BlockTiles& tiles, int expert, int tile, bool high)
      : gemv_(gemv), lora_(gemv.matrices[tiles.matrix(high)].lora) {
    const Matrix& matrix = gemv.matrices[tiles.matrix(high)];
    const int row = min(tiles.first_row(high, tile) + lane_id() / 4, matrix.n - 1);
    bias_ = matrix.bias ? static_cast<const uint16_t*>(matrix.bias) + expert * matrix.n + row : nullptr;
    b_ = static_cast<const uint16_t*>(lora_.values) + expert * lora_.expert_stride + row * lora_.row_stride;
  }

  __device__ void prefetch() const {
    if (bias_) prefetch_to_l2(bias_);
#pragma unroll 1
    for (int r = lane_id() % 4; r < lora_.rank; r += 4) prefetch_to_l2(b_ + r * lora_.rank_stride);
  }

  // For tokens lane % 4 x 2 and the next. An MMA takes eight ranks.
  __device__ float2 load(int first_token, int m) const {
    const float bias = bias_ ? unpack_pair(gemv_.dtype, *bias_).x : 0;
    const float* inputs =
        gemv_.lora_inputs + (first_token + min(lane_id() / 4, m - 1)) * gemv_.lora_ranks + lora_.first_rank;
    const auto b = [&](int r) -> uint32_t { return r < lora_.rank ? b_[r * lora_.rank_stride] : 0; };
    const auto input = [&](int r) { return r < lora_.rank ? inputs[r] : 0; };
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < lora_.rank; first += 8) {
      const int r = first + lane_id() % 4 * 2;
      const uint32_t weights[4] = {b(r) | b(r + 1) << 16};
      const uint32_t tokens = pack_pair(gemv_.dtype, input(r), input(r + 1));
      if (gemv_.dtype == DType::kBFloat16) {
        mma<DType::kBFloat16>(sums, weights, tokens, 0);
      } else {
        mma<DType::kFloat16>(sums, weights, tokens, 0);
      }
    }
    return {fmaf(sums[0], lora_.scaling, bias), fmaf(sums[1], lora_.scaling, bias)};
  }

 private:
  const Gemv& gemv_;
  const LoraB& lora_;
  const uint16_t *bias_, *b_;
};

}  // namespace narrowcast
