// Scales and gates a warpgroup's sums, which are [features, tokens], and writes them as [tokens, outputs]:
// stmatrix transposes 64 tokens at a time into one of two buffers, and the TMA drains that while the next is
// filled, or the next tile multiplied.
#pragma once

#include "common/dtype.cuh"
#include "common/gate.cuh"
#include "fp8_gemm/block.cuh"

namespace narrowcast {

// Promoted sums are scaled already.
template <bool kPromotes, bool kGated>
class Epilogue {
  static constexpr int kRows = kGated ? 1 : 2;  // of outputs that a lane has
  static constexpr int kRowBytes = kRows * TensorMap::kRowBytes / 2;

 public:
  __device__ Epilogue(const Parameters& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer) {}

  // Called before the tile is multiplied, which hides the latency of these loads.
  __device__ void fetch(const Tile& tile) {
    const Gemm& gemm = p_.gemm;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread() + i * kWarpgroupSize, feature = feature_of<kGated>(gemm, tile, i);
      if constexpr (!kPromotes) {
        token_scales_[i] = token < tile.tokens ? __ldg(gemm.token_scales + tile.first_token + token) : 0;
        weight_scales_[i] = __ldg(gemm.scales_of(tile.group, feature));
      }
      bias_bits_[i] = gemm.bias ? __ldg(gemm.bias_of(tile.group, feature)) : 0;
    }
  }

  template <DType kDType>
  __device__ void store(const Tile& tile, const wgmma::Sums<kMostTokens<kPromotes>>& sums) {
    const float2 bias = unpack_pair(kDType, bias_bits_[0] | bias_bits_[1] << 16);
    float* const shared_scales = shared_.token_scales[consumer_];
    if constexpr (!kPromotes) {
      shared_scales[thread()] = token_scales_[0];
      shared_scales[thread() + kWarpgroupSize] = token_scales_[1];
    }
#pragma unroll
    for (int first = 0; first < kMostTokens<kPromotes>; first += kStoreTokens) {
      if (first >= tile.tokens) break;
      if (thread() == 0) wait_for_store_reads<1>();
      sync_warpgroup(consumer_);
      uint32_t matrices[kStoreTokens / 8 * kRows];  // [eight tokens][row]
#pragma unroll
      for (int j = 0; j < kStoreTokens / 8; ++j) {
        const float2 token =
            kPromotes ? float2{1, 1}
                      : reinterpret_cast<const float2*>(shared_scales + first)[4 * j + lane_id() % 4];
        const auto value = [&](int row, int column) {
          const float scale = kPromotes ? 1 : (column ? token.y : token.x) * weight_scales_[row];
          return fmaf(sums[first / 2 + 4 * j + 2 * row + column], scale, row ? bias.y : bias.x);
        };
        const auto output = [&](int row, int column) {
          return kGated ? apply_gate(p_.gemm.gate, value(0, column), value(1, column)) : value(row, column);
        };
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          matrices[j * kRows + row] = pack_pair(kDType, output(row, 0), output(row, 1));
      }
      write_out(tile, first, matrices);
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish() const {
    if (thread() == 0) wait_for_store_reads<0>();
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroupSize; }

  __device__ void write_out(const Tile& tile, int first, const uint32_t* matrices) {
    uint8_t* const buffer = shared_.store_buffers[consumer_][buffer_];
    const int matrix = lane_id() / 8, token = matrix / kRows * 8 + lane_id() % 8;
    const int piece = thread() / kWarpSize * kRows + matrix % kRows;
    uint8_t* const target = buffer + TensorMap::swizzled(token * kRowBytes + piece * 16, kRowBytes);
#pragma unroll
    for (int m = 0; m < kStoreTokens / 8 * kRows; m += 4) {
      store_matrices_transposed(target + m / kRows * 8 * kRowBytes,
                                {matrices[m], matrices[m + 1], matrices[m + 2], matrices[m + 3]});
    }
    fence_shared_for_tma();
    sync_warpgroup(consumer_);
    if (thread() == 0) {
      p_.output.store_rows(buffer, (tile.first_feature + consumer_ * wgmma::kRows) >> kGated,
                           tile.first_token + first, min(tile.tokens - first, kStoreTokens));
    }
    buffer_ ^= 1;
  }

  const Parameters& p_;
  Shared& shared_;
  const int consumer_;
  int buffer_ = 0;
  float token_scales_[2], weight_scales_[2];
  uint32_t bias_bits_[2];
};

}  // namespace narrowcast
