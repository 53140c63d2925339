// The consumer that promotes to fp32: a warpgroup multiplies 64 of a tile's M by all its N, 128 at a time.
//
// Each stage's sums are scaled and added in fp32, while other consumers have the tensor cores. The tokens are
// wgmma's A, where a lane needs the scales of two. As B it would need 32 a stage, which would take shared
// memory longer than the multiplying takes. A wide tile has fewer bytes and barriers for each product.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

constexpr int kPartN = 128;  // of a wgmma, and of a block of scales

// Whether a weight's scale changes along K.
__device__ inline bool has_block_scales(const Gemm& gemm) {
  return 1 << gemm.scale_layout.log_columns < gemm.k;
}

// What a lane multiplies a step's sums by: the scales of its two tokens, times those of the weights' blocks.
// The lanes of a quad have the same tokens, so they load four steps' scales at once, four steps ahead. Each
// quad also loads those of one block, for the whole warp.
template <int kTileN, bool kGated>
class StepScales {
 public:
  static constexpr int kQuad = 4;

  __device__ explicit StepScales(const Parameters& p) : p_(p) {}

  __device__ void start(const Tile& tile) {
    if (tile.m == 0) return;
    const Gemm& gemm = p_.gemm;
    const int quad = lane_id() / kQuad, block = min(quad, (kTileN / kPartN << kGated) - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      tokens_[r] = tile.first_m + min(int(threadIdx.x) / kWarpSize * 16 + quad + 8 * r, tile.m - 1);
    const int n = min(tile.first_n + (block >> kGated) * kPartN, gemm.n - 2) + (block & kGated);
    block_ = reinterpret_cast<const float*>(in_register(uintptr_t(gemm.scales_of(tile.group, n))));
    load(0);
  }

  __device__ void load(int first_step) {
    const Gemm& gemm = p_.gemm;
    const int step = min(first_step + lane_id() % kQuad, p_.steps - 1), count = gemm.scales_per_token;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      ahead_.tokens[r] = __ldg(gemm.token_scales + int64_t(tokens_[r]) * count + min(step, count - 1));
    ahead_.block = has_block_scales(gemm) ? __ldg(block_ + step) : 1;
  }

  // Moves on to the four steps that were loaded last.
  __device__ void advance() { current_ = ahead_; }

  // Those of a part of the tile. Gate and up rows are in different blocks.
  struct Taken {
    float scales[1 << kGated][2];

    __device__ float of_sum(int i) const { return scales[kGated && i / 4 % 2][i / 2 % 2]; }
  };

  // `step` is one of the four.
  __device__ Taken take(int step, int part) const {
    Taken taken;
    const float upper = __shfl_sync(kWholeWarp, current_.tokens[0], step, kQuad);
    const float lower = __shfl_sync(kWholeWarp, current_.tokens[1], step, kQuad);
#pragma unroll
    for (int b = 0; b < 1 << kGated; ++b) {
      const float block = __shfl_sync(kWholeWarp, current_.block, ((part << kGated) + b) * kQuad + step);
      taken.scales[b][0] = upper * block, taken.scales[b][1] = lower * block;
      wgmma::pin(taken.scales[b]);
    }
    return taken;
  }

 private:
  const Parameters& p_;
  int tokens_[2];
  const float* block_;
  struct {
    float tokens[2], block;
  } current_ = {}, ahead_;
};

template <int kTileN, bool kGated>
class PromotingConsumer {
  static constexpr bool kWide = kTileN > kPartN;
  static constexpr int kBoxN = 64;  // the outputs of a store

 public:
  // A consumer holds two sets of sums, which is nearly all the registers.
  static constexpr int kWarpgroups = kWide ? 2 : 3;
  static constexpr int kRegisters = kWide ? 232 : 152, kProducerRegisters = kWide ? 40 : 56;
  static constexpr int kStepM = wgmma::kRows, kWeightBits = 8;
  static constexpr bool kRagged = false, kStagesScales = false;
  static constexpr KSplit kSplit = KSplit::kNone;

  static int tile_n(const Fp8Tiling&) { return kTileN; }
  static int store_box_n(const Gemm&) { return kBoxN; }

  __device__ PromotingConsumer(const Parameters& p, Shared<kWarpgroups>& shared, int consumer)
      : p_(p),
        shared_(shared),
        pipeline_(shared.pipeline(p)),
        epilogue_(p, shared.store_buffers[consumer], consumer),
        release_(p),
        consumer_(consumer) {}

  __device__ void run() {
    StepScales<kTileN, kGated> scales(p_);
    Tile next = next_tile(shared_.tiles, pipeline_);
    scales.start(next);
    while (next.m > 0) {
      const Tile tile = next;
      const bool has_rows = tile.m > consumer_ * wgmma::kRows;
      wgmma::Sums<kTileN> sums = {};
      has_rows ? multiply(tile, scales, sums) : skip_tile();
      next = next_tile(shared_.tiles, pipeline_);
      scales.start(next);  // the epilogue hides the latency of these loads
      if (!has_rows) continue;
      if (p_.gemm.dtype == DType::kFloat16)
        store<DType::kFloat16, true>(tile, sums);
      else if (p_.gemm.bias || !has_block_scales(p_.gemm))
        store<DType::kBFloat16, true>(tile, sums);
      else
        store<DType::kBFloat16, false>(tile, sums);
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

  // Only the scaling lies between a consumer's wgmmas. All else is done while they run.
  __device__ __forceinline__ void multiply(const Tile& tile, StepScales<kTileN, kGated>& scales,
                                           wgmma::Sums<kTileN>& sums) {
    prefetch_terms(tile);
    uint64_t stage = wgmma::descriptor(pipeline_.stage());
#pragma unroll 1
    for (int first = 0;; first += scales.kQuad) {
      scales.advance();
      // Unrolled, or the compiler would move the loaded scales at once, and so wait for them.
#pragma unroll
      for (int step = 0; step < scales.kQuad; ++step) {
        const bool is_last = first + step + 1 == p_.steps;
#pragma unroll
        for (int n = 0; n < kTileN; n += kPartN) {
          const bool ends_stage = n + kPartN == kTileN;
          wgmma::Sums<kPartN> part;
          start_part(part, stage, n);
          const auto taken = scales.take(step, n / kPartN);
          if (step == 0 && ends_stage) scales.load(first + scales.kQuad);
          Barrier& empty = pipeline_.empty();
          if (ends_stage) {
            pipeline_.advance();
            if (!is_last) pipeline_.wait_until_full();
            stage = wgmma::descriptor(pipeline_.stage());
          }
          wgmma::wait<0>();
          wgmma::pin(part);
          if (ends_stage) release_(empty);
          auto& total = reinterpret_cast<wgmma::Sums<kPartN>&>(sums[n / 2]);
#pragma unroll
          for (int i = 0; i < kPartN / 2; ++i) total[i] = fmaf(part[i], taken.of_sum(i), total[i]);
          wgmma::pin(total);
        }
        if (is_last) return;
      }
    }
  }

  // `stage` is a descriptor, which counts in units of 16 bytes.
  __device__ __forceinline__ void start_part(float* part, uint64_t stage, int n) const {
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kStep / wgmma::kK; ++k) {
      const uint64_t weights = stage + n * kStep / 16 + k * wgmma::kNextK;
      const uint64_t tokens = stage + (kTileN + consumer_ * wgmma::kRows) * kStep / 16 + k * wgmma::kNextK;
      wgmma::multiply<kPartN>(part, tokens, weights, k > 0);
    }
    wgmma::commit();
  }

  // For share_terms. The loop along K has no registers to hold them.
  __device__ void prefetch_terms(const Tile& tile) const {
    const Gemm& gemm = p_.gemm;
#pragma unroll
    for (int first = 0; first < kTileN; first += kWarpgroupSize) {
      const int n = n_of(gemm, tile, first + thread_in_consumer());
      if (!has_block_scales(gemm)) prefetch_to_l1(gemm.scales_of(tile.group, n));
      if (gemm.bias) prefetch_to_l1(gemm.bias_of(tile.group, n));
    }
  }

  // The scales and biases of 128 channels.
  __device__ void share_terms(const Tile& tile, int first) const {
    const Gemm& gemm = p_.gemm;
    const int n = n_of(gemm, tile, first + thread_in_consumer());
    const float scale = has_block_scales(gemm) ? 1 : __ldg(gemm.scales_of(tile.group, n));
    const uint32_t bias = gemm.bias ? __ldg(gemm.bias_of(tile.group, n)) : 0;
    reinterpret_cast<float2*>(shared_.column_terms[consumer_])[thread_in_consumer()] = {
        scale, unpack_pair(gemm.dtype, bias).x};
  }

  // kHasTerms is whether the channels may have scales or biases.
  template <DType kDType, bool kHasTerms>
  __device__ __forceinline__ void store(const Tile& tile, const wgmma::Sums<kTileN>& sums) {
    const auto* column_terms =
        reinterpret_cast<const float4*>(shared_.column_terms[consumer_]) + lane_id() % 4;
    // The values of a row at two neighbouring channels, from run `j` of 8.
    const auto values = [&](int j, int row) {
      const float2 pair{sums[4 * j + 2 * row], sums[4 * j + 2 * row + 1]};
      if constexpr (!kHasTerms) return pair;
      const auto [scale, bias, next_scale, next_bias] = column_terms[4 * (j % 16)];
      return float2{fmaf(pair.x, scale, bias), fmaf(pair.y, next_scale, next_bias)};
    };
    const auto outputs = [&](int j, int row) {
      if constexpr (!kGated) return values(j, row);
      const float2 gates = values(j << kGated, row), ups = values((j << kGated) + kGated, row);
      return float2{activate(p_.gemm.activation, gates.x, ups.x),
                    activate(p_.gemm.activation, gates.y, ups.y)};
    };
    const int row = thread_in_consumer() / kWarpSize * 16 + lane_id() % 16,
              first_m = consumer_ * wgmma::kRows;
#pragma unroll
    for (int first = 0; first < kTileN >> kGated; first += kBoxN) {
      if (kHasTerms && (first << kGated) % kWarpgroupSize == 0) share_terms(tile, first << kGated);
      uint8_t* const buffer = epilogue_.take_buffer();
      uint32_t matrices[kBoxN / 16][4];
#pragma unroll
      for (int m = 0; m < kBoxN / 4; ++m) {
        const float2 pair = outputs(first / 8 + m / 2, m % 2);
        matrices[m / 4][m % 4] = pack_pair(kDType, pair.x, pair.y);
      }
#pragma unroll
      for (int i = 0; i < kBoxN / 16; ++i) {
        const int offset = row * 2 * kBoxN + (2 * i + lane_id() / 16) * 16;
        store_matrices<false>(buffer + TensorMap::swizzled(offset, 2 * kBoxN), matrices[i]);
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
