// Multiplies 64 features by all of a tile's tokens. The tokens are on wgmma's variable side, so a tile costs
// what its tokens need, in steps of 16. The sums stay in the tensor cores, which keep about 14 bits of them,
// and are scaled at the end. A ragged depth can be any length, so there a tile is half as wide, and its sums
// are added up in fp32 every few steps.
#pragma once

#include "fp8_gemm/consumer.cuh"

namespace narrowcast {

template <bool kGated, bool kRagged>
class FastConsumer {
  static constexpr int kOutputs = kGated ? 1 : 2;  // that a lane has of each token
  static constexpr int kMostTokens = kRagged ? kPromotingTokens : wgmma::kMaxColumns, kRunSteps = 4;
  static constexpr int kRowBytes = kOutputs * TensorMap::kRowBytes / 2;

 public:
  __device__ FastConsumer(const Parameters& p, Shared& shared, int consumer)
      : p_(p),
        shared_(shared),
        ring_(shared.ring(p)),
        output_(p, shared, consumer),
        release_(p),
        consumer_(consumer) {}

  __device__ void run() {
    for (Tile tile; (tile = next_tile(shared_, ring_)).tokens > 0;) {
      fetch_scales(tile);  // the multiplying hides the latency of these loads
      wgmma::with_width<wgmma::kColumnStep, kMostTokens>(tile.tokens, [&](auto width) {
        if constexpr (kRagged) {
          multiply_in_runs<width.value>(p_.steps_of<true>(tile));
        } else {
          multiply<width.value>(sums_, p_.steps);
        }
      });
      p_.gemm.dtype == DType::kBFloat16 ? store<DType::kBFloat16>(tile) : store<DType::kFloat16>(tile);
    }
  }

 private:
  __device__ void fetch_scales(const Tile& tile) {
    const Gemm& gemm = p_.gemm;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread_in_consumer() + i * kWarpgroupSize;
      const int feature =
          feature_of<kGated>(gemm, tile, threadIdx.x / kWarpSize * 16 + 8 * i + lane_id() / 4);
      token_scales_[i] = token < tile.tokens ? __ldg(gemm.token_scales + tile.first_token + token) : 0;
      weight_scales_[i] = __ldg(gemm.scales_of(tile.group, feature));
      bias_bits_[i] = gemm.bias ? __ldg(gemm.bias_of(tile.group, feature)) : 0;
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply_in_runs(int steps) {
    wgmma::Sums<kMostTokens> of_run = {};
#pragma unroll
    for (float& sum : sums_) sum = 0;
#pragma unroll 1
    for (; steps > 0; steps -= kRunSteps) {
      multiply<kTokens>(of_run, min(steps, kRunSteps));
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums_[i] += of_run[i];
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply(wgmma::Sums<kMostTokens>& sums, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      start_multiplying<kTokens>(sums, ring_.stage() + consumer_ * kConsumerBytes,
                                 ring_.stage() + p_.tokens_offset, step > 0);
      wgmma::wait<1>();  // the tensor cores keep this stage's work while the last one is handed back
      if (step > 0) release_(ring_.previous_empty());
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    release_(ring_.previous_empty());
  }

  // The sums are [features, tokens], so stmatrix transposes them.
  template <DType kDType>
  __device__ void store(const Tile& tile) {
    const float2 bias = unpack_pair(kDType, bias_bits_[0] | bias_bits_[1] << 16);
    float* const of_columns = shared_.of_columns[consumer_];
    of_columns[thread_in_consumer()] = token_scales_[0];
    of_columns[thread_in_consumer() + kWarpgroupSize] = token_scales_[1];
    const int matrix = lane_id() / 8, row = matrix / kOutputs * 8 + lane_id() % 8;
    const int piece = thread_in_consumer() / kWarpSize * kOutputs + matrix % kOutputs;
#pragma unroll
    for (int first = 0; first < kMostTokens; first += kStoreTokens) {
      if (first >= tile.tokens) break;
      uint8_t* const target =
          output_.take_buffer() + TensorMap::swizzled(row * kRowBytes + piece * 16, kRowBytes);
      uint32_t matrices[kStoreTokens / 32 * kOutputs][4];
#pragma unroll
      for (int m = 0; m < kStoreTokens / 8 * kOutputs; ++m) {
        const int token = first + m / kOutputs * 8;
        const float2 scales = reinterpret_cast<const float2*>(of_columns + token)[lane_id() % 4];
        const auto value = [&](int i, int column) {
          return fmaf(sums_[token / 2 + 2 * i + column], (column ? scales.y : scales.x) * weight_scales_[i],
                      i ? bias.y : bias.x);
        };
        const auto output = [&](int column) {
          return kGated ? apply_gate(p_.gemm.gate, value(0, column), value(1, column)) : value(m % 2, column);
        };
        matrices[m / 4][m % 4] = pack_pair(kDType, output(0), output(1));
      }
#pragma unroll
      for (int i = 0; i < kStoreTokens / 32 * kOutputs; ++i) {
        store_matrices<true>(target + i * 32 / kOutputs * kRowBytes, matrices[i]);
      }
      output_.send((tile.first_feature + consumer_ * wgmma::kRows) >> kGated, tile.first_token + first,
                   tile.tokens - first);
    }
  }

  const Parameters& p_;
  Shared& shared_;
  Ring ring_;
  Output output_;
  const Release<false> release_;
  const int consumer_;
  wgmma::Sums<kMostTokens> sums_ = {};
  float token_scales_[2], weight_scales_[2];
  uint32_t bias_bits_[2];
};

}  // namespace narrowcast
