// The fast consumer's loops along K for E4M3 weights, which wgmma reads from shared memory as they are.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

// A tile that is wider than kWidest takes two wgmmas side by side.
template <int kWidest = wgmma::kMaxColumns>
class Mainloop {
 public:
  static constexpr int kMaxTileM = wgmma::kMaxColumns, kStepM = wgmma::kColumnStep, kWeightBits = 8;
  static constexpr bool kRagged = false, kStagesScales = false;
  static constexpr KSplit kSplit = KSplit::kNone;
  static constexpr float kUnit = 1;  // what the epilogue multiplies the sums by, besides the scales

  Pipeline pipeline;

  __device__ Mainloop(const Parameters& p, const Pipeline& pipeline, int consumer)
      : pipeline(pipeline), p_(p), release_(p), consumer_(consumer) {}

  __device__ __forceinline__ void run(const Tile& tile, Steps steps, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    wgmma::with_width(tile.m, [&](auto width) { multiply<width.value>(sums, steps.end); });
  }

 protected:
  template <int kTileM, int kSums>
  __device__ __forceinline__ void multiply(float (&sums)[kSums], int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline.advance()) {
      pipeline.wait_until_full();
      start_stage<kTileM>(sums, step > 0);
      wgmma::wait<1>();  // this stage's wgmmas run on while the previous stage is released
      if (step > 0) release_(pipeline.previous_empty());
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    release_(pipeline.previous_empty());
  }

 private:
  template <int kTileM>
  __device__ __forceinline__ void start_stage(float* sums, bool accumulate) const {
    const uint64_t weights = wgmma::descriptor(pipeline.stage() + consumer_ * wgmma::kRows * kStep);
    const uint64_t tokens = wgmma::descriptor(pipeline.stage() + p_.tokens_offset);
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kStep / wgmma::kK; ++k) {
      const uint64_t a = weights + k * wgmma::kNextK, b = tokens + k * wgmma::kNextK;
      wgmma::multiply<(kTileM < kWidest ? kTileM : kWidest)>(sums, a, b, k > 0 || accumulate);
      if constexpr (kTileM > kWidest)  // a descriptor counts in units of 16 bytes
        wgmma::multiply<kTileM - kWidest>(sums + kWidest / 2, a, b + kWidest * kStep / 16,
                                          k > 0 || accumulate);
    }
    wgmma::commit();
  }

  const Parameters& p_;
  const Release release_;
  const int consumer_;
};

// A ragged K can be any length, so a tile is half as wide, and its sums are promoted to fp32 every few steps.
class RaggedMainloop : public Mainloop<> {
 public:
  static constexpr int kMaxTileM = wgmma::kMaxColumns / 2;
  static constexpr bool kRagged = true;

  using Mainloop::Mainloop;

  __device__ __forceinline__ void run(const Tile& tile, Steps steps, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    wgmma::with_width<wgmma::kColumnStep, kMaxTileM>(
        tile.m, [&](auto width) { multiply_in_runs<width.value>(sums, steps.end); });
  }

 private:
  template <int kTileM>
  __device__ __forceinline__ void multiply_in_runs(wgmma::Sums<kMaxTileM>& sums, int steps) {
    constexpr int kRunSteps = 4;
    wgmma::Sums<kMaxTileM> run_sums = {};
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (; steps > 0; steps -= kRunSteps) {
      multiply<kTileM>(run_sums, min(steps, kRunSteps));
#pragma unroll
      for (int i = 0; i < kTileM / 2; ++i) sums[i] += run_sums[i];
    }
  }
};

}  // namespace narrowcast
