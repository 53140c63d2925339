// Multiplies 64 tokens by all 128 features of a tile. Each stage's sums are scaled and added in fp32, while
// the other consumer has the tensor cores. The tokens are on wgmma's fixed side, where a lane needs the
// scales of two; on the other side, reading 32 a stage would take shared memory longer than the multiplying
// does.
#pragma once

#include "fp8_gemm/consumer.cuh"

namespace narrowcast {

template <bool kGated>
class PromotingConsumer {
  static constexpr int kFeatures = kMostConsumers * wgmma::kRows;

 public:
  __device__ PromotingConsumer(const Parameters& p, Shared& shared, int consumer)
      : p_(p),
        shared_(shared),
        ring_(shared.ring(p)),
        output_(p, shared, consumer),
        release_(p),
        consumer_(consumer) {}

  __device__ void run() {
    const Gemm& gemm = p_.gemm;
    for (Tile tile; (tile = next_tile(shared_, ring_)).tokens > 0;) {
      if (tile.tokens <= consumer_ * wgmma::kRows) {
        pass_on();
        continue;
      }
      const int feature = feature_of<kGated>(gemm, tile, thread_in_consumer());
      const float scale = has_block_scales(gemm) ? 1 : __ldg(gemm.scales_of(tile.group, feature));
      const uint32_t bias = gemm.bias ? __ldg(gemm.bias_of(tile.group, feature)) : 0;
      wgmma::Sums<kFeatures> sums = {};
      multiply(sums);
      reinterpret_cast<float2*>(shared_.of_columns[consumer_])[thread_in_consumer()] = {
          scale, unpack_pair(gemm.dtype, bias).x};
      gemm.dtype == DType::kBFloat16 ? store<DType::kBFloat16>(tile, sums)
                                     : store<DType::kFloat16>(tile, sums);
    }
  }

 private:
  __device__ void pass_on() {
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      release_(ring_.empty());
    }
  }

  __device__ __forceinline__ void multiply(wgmma::Sums<kFeatures>& sums) {
    const int token = threadIdx.x / kWarpSize * 16 + lane_id() / 4;
    const bool in_blocks = has_block_scales(p_.gemm);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, ring_.advance()) {
      uint8_t* const stage = ring_.first_stage() + ring_.index() * kPromotingStageBytes;
      const auto& scales = *reinterpret_cast<const StageScales*>(stage + kPromotingScalesAt);
      ring_.wait_until_full();
      const float tokens[] = {scales.of_tokens[token], scales.of_tokens[token + 8]};
      const float2 blocks = in_blocks ? scales.of_blocks : float2{1, 1};
      wgmma::Sums<kFeatures> part;
      start_multiplying<kFeatures>(part, stage + (kMostConsumers + consumer_) * kConsumerBytes, stage, false);
      wgmma::wait<0>();
      wgmma::pin(part);
      const float factors[] = {tokens[0] * blocks.x, tokens[1] * blocks.x, tokens[0] * blocks.y,
                               tokens[1] * blocks.y};
      release_(ring_.empty());
#pragma unroll
      for (int i = 0; i < kFeatures / 2; ++i)
        sums[i] = fmaf(part[i], factors[i / 2 % (kGated ? 4 : 2)], sums[i]);
    }
  }

  template <DType kDType>
  __device__ void store(const Tile& tile, const wgmma::Sums<kFeatures>& sums) {
    const auto* of_columns = reinterpret_cast<const float4*>(shared_.of_columns[consumer_]) + lane_id() % 4;
    // Of a row and two neighbouring features, from run `j` of 8.
    const auto values = [&](int j, int row) {
      const auto [scale, bias, next_scale, next_bias] = of_columns[4 * j];
      return float2{fmaf(sums[4 * j + 2 * row], scale, bias),
                    fmaf(sums[4 * j + 2 * row + 1], next_scale, next_bias)};
    };
    const auto outputs = [&](int j, int row) {
      if constexpr (!kGated) return values(j, row);
      const float2 gates = values(2 * j % 16, row), ups = values(2 * j % 16 + 1, row);
      return float2{apply_gate(p_.gemm.gate, gates.x, ups.x), apply_gate(p_.gemm.gate, gates.y, ups.y)};
    };
    const int row = thread_in_consumer() / kWarpSize * 16 + lane_id() % 16,
              first_token = consumer_ * wgmma::kRows;
#pragma unroll
    for (int first = 0; first < kFeatures >> kGated; first += 64) {
      uint8_t* const buffer = output_.take_buffer();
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
      output_.send((tile.first_feature >> kGated) + first, tile.first_token + first_token,
                   tile.tokens - first_token);
    }
  }

  const Parameters& p_;
  Shared& shared_;
  Ring ring_;
  Output output_;
  const Release<true> release_;
  const int consumer_;
};

}  // namespace narrowcast
