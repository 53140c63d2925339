// The fast consumer's loops along K for E4M3 weights, which wgmma reads from shared memory as they are.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"

namespace narrowcast {

class Mainloop {
 public:
  static constexpr int kMaxTileM = wgmma::kMaxColumns, kStepM = wgmma::kColumnStep, kWeightBits = 8;
  static constexpr bool kRagged = false, kStagesScales = false, kSplitsK = false;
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

// For weights with a scale for each step, as convert_rows leaves them. The sums are kept in units of the
// current step's scale, and are multiplied in place when that changes, while the other consumer has the
// tensor cores. A row's word 0 is its last unit, for the epilogue, and word s is the change ahead of step s.
class RescalingMainloop : public Mainloop {
 public:
  static constexpr int kStepM = 2 * wgmma::kColumnStep;

  using Mainloop::Mainloop;

  __device__ __forceinline__ void run(const Tile& tile, Steps steps, wgmma::Sums<kMaxTileM>& sums,
                                      float (&weight_scales)[2]) {
    Changes changes(p_, tile);
    wgmma::with_width<kStepM, kMaxTileM, kStepM>(tile.m, [&](auto width) __attribute__((always_inline)) {
#pragma unroll 1
      for (int first = 0; first < steps.end; first += 4) {
        // A loop of its own, or a step would wait for the loads that are meant for a later one.
        changes.advance_to(first);
#pragma unroll 1
        for (int step = first; step < min(first + 4, steps.end); ++step, pipeline.advance())
          multiply_step<width.value>(step, changes, sums);
      }
    });
  }

 private:
  // Those of a lane's two rows. A quad has the same rows, so it loads four steps' at once, four steps ahead.
  class Changes {
   public:
    float of_row[2] = {};

    __device__ Changes(const Parameters& p, const Tile& tile) : p_(p) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        rows_[r] = p.gemm.scales_of(tile.group,
                                    n_of(p.gemm, tile, threadIdx.x / kWarpSize * 16 + 8 * r + lane_id() / 4));
      load(1);
    }

    __device__ void advance_to(int first_step) {
      current_[0] = ahead_[0], current_[1] = ahead_[1];
      load(first_step + 5);
    }

    __device__ void take_after(int step) {
#pragma unroll
      for (int r = 0; r < 2; ++r) of_row[r] = __shfl_sync(kWholeWarp, current_[r], step, 4);
    }

   private:
    __device__ void load(int first_step) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        ahead_[r] = __ldca(rows_[r] + min(first_step + lane_id() % 4, p_.steps - 1));
    }

    const Parameters& p_;
    const float* rows_[2];
    float current_[2] = {}, ahead_[2];
  };

  // A wide tile goes in two halves, so that one is multiplied while the other is rescaled.
  template <int kTileM>
  __device__ __forceinline__ void multiply_step(int step, Changes& changes, wgmma::Sums<kMaxTileM>& sums) {
    constexpr int kHalf = kMaxTileM / 2;
    pipeline.wait_until_full();
    multiply_tokens<0, (kTileM < kHalf ? kTileM : kHalf)>(step, changes, sums);
    wgmma::wait<1>();  // waits for nothing, but without it ptxas waits for the first half
    if constexpr (kTileM > kHalf) multiply_tokens<kHalf, kTileM - kHalf>(step, changes, sums);
    changes.take_after(step);
    wgmma::wait<0>();
    wgmma::pin(sums);
    release_(pipeline.empty());
  }

  template <int kFirst, int kCount>
  __device__ __forceinline__ void multiply_tokens(int step, const Changes& changes, float* sums) {
    rescale<kCount>(sums + kFirst / 2, changes.of_row[0], changes.of_row[1]);
    start_multiplying<kCount>(sums + kFirst / 2, pipeline.stage() + consumer_ * wgmma::kRows * kStep,
                              pipeline.stage() + p_.tokens_offset + kFirst * kStep, step > 0);
  }
};

// A ragged K can be any length, so a tile is half as wide, and its sums are promoted to fp32 every few steps.
class RaggedMainloop : public Mainloop {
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
