// The consumer that promotes to fp32: a warpgroup multiplies 64 of a tile's M by all 128 of its N.
//
// Each stage's sums are scaled and added in fp32, while the other consumer has the tensor cores. The tokens
// are wgmma's A, where a lane needs the scales of two. As B it would need 32 a stage, which would take shared
// memory longer than the multiplying takes.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

template <bool kGated>
class PromotingConsumer {
  static constexpr int kTileN = kMaxConsumers * wgmma::kRows;

 public:
  __device__ PromotingConsumer(const Parameters& p, Shared& shared, int consumer)
      : p_(p),
        shared_(shared),
        pipeline_(shared.pipeline(p)),
        epilogue_(p, shared, consumer),
        release_(p),
        consumer_(consumer) {}

  __device__ void run() {
    const Gemm& gemm = p_.gemm;
    for (Tile tile; (tile = next_tile(shared_, pipeline_)).m > 0;) {
      if (tile.m <= consumer_ * wgmma::kRows) {
        skip_tile();
        continue;
      }
      const int n = n_of<kGated>(gemm, tile, thread_in_consumer());
      const float scale = has_block_scales(gemm) ? 1 : __ldg(gemm.scales_of(tile.group, n));
      const uint32_t bias = gemm.bias ? __ldg(gemm.bias_of(tile.group, n)) : 0;
      wgmma::Sums<kTileN> sums = {};
      multiply(sums);
      reinterpret_cast<float2*>(shared_.column_terms[consumer_])[thread_in_consumer()] = {
          scale, unpack_pair(gemm.dtype, bias).x};
      gemm.dtype == DType::kBFloat16 ? store<DType::kBFloat16>(tile, sums)
                                     : store<DType::kFloat16>(tile, sums);
    }
  }

 private:
  __device__ void skip_tile() {
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, pipeline_.advance()) {
      pipeline_.wait_until_full();
      release_(pipeline_.empty());
    }
  }

  __device__ __forceinline__ void multiply(wgmma::Sums<kTileN>& sums) {
    const int token = threadIdx.x / kWarpSize * 16 + lane_id() / 4;
    const bool in_blocks = has_block_scales(p_.gemm);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, pipeline_.advance()) {
      uint8_t* const stage = pipeline_.first_stage() + pipeline_.index() * kPromotingStageBytes;
      const auto& scales = *reinterpret_cast<const StageScales*>(stage + kPromotingScalesAt);
      pipeline_.wait_until_full();
      const float tokens[] = {scales.tokens[token], scales.tokens[token + 8]};
      const float2 blocks = in_blocks ? scales.blocks : float2{1, 1};
      wgmma::Sums<kTileN> stage_sums;
      start_multiplying<kTileN>(stage_sums, stage + (kMaxConsumers + consumer_) * kConsumerBytes, stage,
                                false);
      wgmma::wait<0>();
      wgmma::pin(stage_sums);
      const float factors[] = {tokens[0] * blocks.x, tokens[1] * blocks.x, tokens[0] * blocks.y,
                               tokens[1] * blocks.y};
      release_(pipeline_.empty());
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i)
        sums[i] = fmaf(stage_sums[i], factors[i / 2 % (kGated ? 4 : 2)], sums[i]);
    }
  }

  template <DType kDType>
  __device__ void store(const Tile& tile, const wgmma::Sums<kTileN>& sums) {
    const auto* column_terms =
        reinterpret_cast<const float4*>(shared_.column_terms[consumer_]) + lane_id() % 4;
    // The values of a row at two neighbouring channels, from run `j` of 8.
    const auto values = [&](int j, int row) {
      const auto [scale, bias, next_scale, next_bias] = column_terms[4 * j];
      return float2{fmaf(sums[4 * j + 2 * row], scale, bias),
                    fmaf(sums[4 * j + 2 * row + 1], next_scale, next_bias)};
    };
    const auto outputs = [&](int j, int row) {
      if constexpr (!kGated) return values(j, row);
      const float2 gates = values(2 * j % 16, row), ups = values(2 * j % 16 + 1, row);
      return float2{activate(p_.gemm.activation, gates.x, ups.x),
                    activate(p_.gemm.activation, gates.y, ups.y)};
    };
    const int row = thread_in_consumer() / kWarpSize * 16 + lane_id() % 16,
              first_m = consumer_ * wgmma::kRows;
#pragma unroll
    for (int first = 0; first < kTileN >> kGated; first += 64) {
      uint8_t* const buffer = epilogue_.take_buffer();
      uint32_t matrices[4][4];
#pragma unroll
      for (int m = 0; m < 16; ++m) {
        const float2 pair = outputs(first / 8 + m / 2, m % 2);
        matrices[m / 4][m % 4] = pack_pair(kDType, pair.x, pair.y);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = row * TensorMap::kRowBytes + (2 * i + lane_id() / 16) * 16;
        store_matrices<false>(buffer + TensorMap::swizzled(offset, TensorMap::kRowBytes), matrices[i]);
      }
      epilogue_.send((tile.first_n >> kGated) + first, tile.first_m + first_m, tile.m - first_m);
    }
  }

  const Parameters& p_;
  Shared& shared_;
  Pipeline pipeline_;
  EpilogueStore epilogue_;
  const Release<true> release_;
  const int consumer_;
};

}  // namespace narrowcast
