// The consumer with fast accumulation: a warpgroup multiplies 64 of N by all of a tile's M.
//
// The operands are swapped: the tokens are wgmma's B, whose width is variable. A tile then costs what its
// tokens need, in steps of 16, so one kernel serves both a single token and thousands. The sums stay in the
// tensor cores, which keep about 14 bits of them, and are scaled in the epilogue. A ragged K can be any
// length, so there a tile is half as wide, and its sums are promoted to fp32 every few steps.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

template <bool kGated, bool kRagged>
class FastConsumer {
  static constexpr int kOutputs = kGated ? 1 : 2;  // that a lane has of each token
  static constexpr int kMaxTileM = kRagged ? kPromotingTileM : wgmma::kMaxColumns, kRunSteps = 4;
  static constexpr int kRowBytes = kOutputs * TensorMap::kRowBytes / 2;

 public:
  __device__ FastConsumer(const Parameters& p, Shared& shared, int consumer)
      : p_(p),
        shared_(shared),
        pipeline_(shared.pipeline(p)),
        epilogue_(p, shared, consumer),
        release_(p),
        consumer_(consumer) {}

  __device__ void run() {
    for (Tile tile; (tile = next_tile(shared_, pipeline_)).m > 0;) {
      fetch_scales(tile);  // the multiplying hides the latency of these loads
      wgmma::with_width<wgmma::kColumnStep, kMaxTileM>(tile.m, [&](auto width) {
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
      const int n = n_of<kGated>(gemm, tile, threadIdx.x / kWarpSize * 16 + 8 * i + lane_id() / 4);
      token_scales_[i] = token < tile.m ? __ldg(gemm.token_scales + tile.first_m + token) : 0;
      weight_scales_[i] = __ldg(gemm.scales_of(tile.group, n));
      bias_bits_[i] = gemm.bias ? __ldg(gemm.bias_of(tile.group, n)) : 0;
    }
  }

  template <int kTileM>
  __device__ __forceinline__ void multiply_in_runs(int steps) {
    wgmma::Sums<kMaxTileM> run_sums = {};
#pragma unroll
    for (float& sum : sums_) sum = 0;
#pragma unroll 1
    for (; steps > 0; steps -= kRunSteps) {
      multiply<kTileM>(run_sums, min(steps, kRunSteps));
#pragma unroll
      for (int i = 0; i < kTileM / 2; ++i) sums_[i] += run_sums[i];
    }
  }

  template <int kTileM>
  __device__ __forceinline__ void multiply(wgmma::Sums<kMaxTileM>& sums, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline_.advance()) {
      pipeline_.wait_until_full();
      start_multiplying<kTileM>(sums, pipeline_.stage() + consumer_ * kConsumerBytes,
                                pipeline_.stage() + p_.tokens_offset, step > 0);
      wgmma::wait<1>();  // this stage's wgmmas run on while the previous stage is released
      if (step > 0) release_(pipeline_.previous_empty());
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    release_(pipeline_.previous_empty());
  }

  // The epilogue. The sums are [N, M], so stmatrix transposes them.
  template <DType kDType>
  __device__ void store(const Tile& tile) {
    const float2 bias = unpack_pair(kDType, bias_bits_[0] | bias_bits_[1] << 16);
    float* const column_terms = shared_.column_terms[consumer_];
    column_terms[thread_in_consumer()] = token_scales_[0];
    column_terms[thread_in_consumer() + kWarpgroupSize] = token_scales_[1];
    const int matrix = lane_id() / 8, row = matrix / kOutputs * 8 + lane_id() % 8;
    const int piece = thread_in_consumer() / kWarpSize * kOutputs + matrix % kOutputs;
#pragma unroll
    for (int first = 0; first < kMaxTileM; first += kStoreBoxM) {
      if (first >= tile.m) break;
      uint8_t* const target =
          epilogue_.take_buffer() + TensorMap::swizzled(row * kRowBytes + piece * 16, kRowBytes);
      uint32_t matrices[kStoreBoxM / 32 * kOutputs][4];
#pragma unroll
      for (int m = 0; m < kStoreBoxM / 8 * kOutputs; ++m) {
        const int token = first + m / kOutputs * 8;
        const float2 scales = reinterpret_cast<const float2*>(column_terms + token)[lane_id() % 4];
        const auto value = [&](int i, int column) {
          return fmaf(sums_[token / 2 + 2 * i + column], (column ? scales.y : scales.x) * weight_scales_[i],
                      i ? bias.y : bias.x);
        };
        const auto output = [&](int column) {
          return kGated ? activate(p_.gemm.activation, value(0, column), value(1, column))
                        : value(m % 2, column);
        };
        matrices[m / 4][m % 4] = pack_pair(kDType, output(0), output(1));
      }
#pragma unroll
      for (int i = 0; i < kStoreBoxM / 32 * kOutputs; ++i) {
        store_matrices<true>(target + i * 32 / kOutputs * kRowBytes, matrices[i]);
      }
      epilogue_.send((tile.first_n + consumer_ * wgmma::kRows) >> kGated, tile.first_m + first,
                     tile.m - first);
    }
  }

  const Parameters& p_;
  Shared& shared_;
  Pipeline pipeline_;
  EpilogueStore epilogue_;
  const Release<false> release_;
  const int consumer_;
  wgmma::Sums<kMaxTileM> sums_ = {};
  float token_scales_[2], weight_scales_[2];
  uint32_t bias_bits_[2];
};

}  // namespace narrowcast
