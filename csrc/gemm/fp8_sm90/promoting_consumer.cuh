// The consumer that promotes to fp32: a warpgroup multiplies 64 of a tile's M by all 128 of its N.
//
// Each stage's sums are scaled and added in fp32, while the other two consumers have the tensor cores. The
// tokens are wgmma's A, where a lane needs the scales of two. As B it would need 32 a stage, which would take
// shared memory longer than the multiplying takes.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

// Whether a weight's scale changes along K.
__device__ inline bool has_block_scales(const Gemm& gemm) {
  return 1 << gemm.scale_layout.log_columns < gemm.k;
}

// What a lane multiplies a step's sums by: the scales of its two tokens, times that of the weights' block.
// The lanes of a quad have the same tokens, so they load four steps' scales at once, a step before the first
// is needed.
template <bool kGated>
class StepScales {
 public:
  static constexpr int kCount = kGated ? 4 : 2;  // gate and up rows are in different blocks

  __device__ StepScales(const Parameters& p, const Tile& tile) : p_(p), tile_(tile) { load(0); }

  __device__ void take(int step, float (&scales)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      scales[i] = __shfl_sync(kWholeWarp, tokens_[i % 2] * blocks_[i / 2], step, kQuad);
    if (step % kQuad == kQuad - 1) load(step + 1);
  }

 private:
  static constexpr int kQuad = 4;

  __device__ void load(int first_step) {
    const Gemm& gemm = p_.gemm;
    const int step = min(first_step + lane_id() % kQuad, p_.steps - 1);
    const int token = threadIdx.x / kWarpSize * 16 + lane_id() / kQuad;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = tile_.first_m + min(token + 8 * i, tile_.m - 1);
      tokens_[i] =
          __ldg(gemm.token_scales + row * gemm.scales_per_token + min(step, gemm.scales_per_token - 1));
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int n = min(tile_.first_n, gemm.n - 2) + i;
      blocks_[i] = has_block_scales(gemm) ? __ldg(gemm.scales_of(tile_.group, n) + step) : 1;
    }
  }

  const Parameters& p_;
  const Tile& tile_;
  float tokens_[2], blocks_[kCount / 2];
};

template <bool kGated>
class PromotingConsumer {
 public:
  // A consumer holds two sets of sums, which with three consumers is nearly all the registers.
  static constexpr int kWarpgroups = 3, kRegisters = 152, kProducerRegisters = 56;
  static constexpr int kTileN = 128, kStepM = wgmma::kRows, kWeightBits = 8;
  static constexpr bool kRagged = false, kStagesScales = false, kSplitsK = false;

  static int tile_n(const Fp8Tiling&) { return kTileN; }
  static int store_box_n(const Gemm&) { return 64; }

  __device__ PromotingConsumer(const Parameters& p, Shared<kWarpgroups>& shared, int consumer)
      : p_(p),
        shared_(shared),
        pipeline_(shared.pipeline(p)),
        epilogue_(p, shared.store_buffers[consumer], consumer),
        release_(p),
        consumer_(consumer) {}

  __device__ void run() {
    const Gemm& gemm = p_.gemm;
    for (Tile tile; (tile = next_tile(shared_.tiles, pipeline_)).m > 0;) {
      if (tile.m <= consumer_ * wgmma::kRows) {
        skip_tile();
        continue;
      }
      const int n = n_of(gemm, tile, thread_in_consumer());
      const float scale = has_block_scales(gemm) ? 1 : __ldg(gemm.scales_of(tile.group, n));
      const uint32_t bias = gemm.bias ? __ldg(gemm.bias_of(tile.group, n)) : 0;
      wgmma::Sums<kTileN> sums = {};
      multiply(tile, sums);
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
      __syncwarp();  // no lane may still be waiting when the stage is filled again
      release_(pipeline_.empty());
    }
  }

  __device__ __forceinline__ void multiply(const Tile& tile, wgmma::Sums<kTileN>& sums) {
    StepScales<kGated> step_scales(p_, tile);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, pipeline_.advance()) {
      uint8_t* const stage = pipeline_.stage();
      wgmma::Sums<kTileN> stage_sums;
      float scales[step_scales.kCount];
      pipeline_.wait_until_full();
      start_multiplying<kTileN>(stage_sums, stage + (kTileN + consumer_ * wgmma::kRows) * kStep, stage,
                                false);
      step_scales.take(step, scales);
      wgmma::wait<0>();
      wgmma::pin(stage_sums);
      release_(pipeline_.empty());
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i)
        sums[i] = fmaf(stage_sums[i], scales[i / 2 % step_scales.kCount], sums[i]);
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
  Shared<kWarpgroups>& shared_;
  Pipeline pipeline_;
  EpilogueStore epilogue_;
  const Release release_;
  const int consumer_;
};

}  // namespace narrowcast
