// The fast consumer's loops along K for E4M3 weights, which wgmma reads from shared memory as they are.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

class Mainloop {
 public:
  static constexpr int kMaxTileM = wgmma::kMaxColumns, kStepM = wgmma::kColumnStep, kWeightBits = 8;
  static constexpr bool kRagged = false, kStagesScales = false;
  static constexpr float kUnit = 1;  // what the epilogue multiplies the sums by, besides the scales

  Pipeline pipeline;

  __device__ Mainloop(const Parameters& p, const Pipeline& pipeline, int consumer)
      : pipeline(pipeline), p_(p), release_(p), consumer_(consumer) {}

  __device__ __forceinline__ void run(const Tile& tile, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    wgmma::with_width(tile.m, [&](auto width) { multiply<width.value>(sums, p_.steps); });
  }

 protected:
  template <int kTileM, int kSums>
  __device__ __forceinline__ void multiply(float (&sums)[kSums], int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline.advance()) {
      pipeline.wait_until_full();
      start_multiplying<kTileM>(sums, pipeline.stage() + consumer_ * wgmma::kRows * kStep,
                                pipeline.stage() + p_.tokens_offset, step > 0);
      wgmma::wait<1>();  // this stage's wgmmas run on while the previous stage is released
      if (step > 0) release_(pipeline.previous_empty());
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    release_(pipeline.previous_empty());
  }

  const Parameters& p_;
  const Release release_;
  const int consumer_;
};

// A ragged K can be any length, so a tile is half as wide, and its sums are promoted to fp32 every few steps.
class RaggedMainloop : public Mainloop {
 public:
  static constexpr int kMaxTileM = wgmma::kMaxColumns / 2;
  static constexpr bool kRagged = true;

  using Mainloop::Mainloop;

  __device__ __forceinline__ void run(const Tile& tile, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    wgmma::with_width<wgmma::kColumnStep, kMaxTileM>(
        tile.m, [&](auto width) { multiply_in_runs<width.value>(sums, p_.steps_of<true>(tile)); });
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
