// One warp's online softmax over tiles of 16 tokens, for eight query heads. Lane 4 g + t has four scores of
// head g, and sums an eighth of the values' dims for heads 2 t and 2 t + 1.
#pragma once

#include "common/attention/lanes.cuh"

namespace narrowcast {

constexpr int kBlockHeads = 8;
constexpr float kLog2E = 1.44269504f;
constexpr float kNoScore = -1e30f;  // finite, since a warp may see no token

// A head's attention to some of the tokens. Scores are in base 2.
template <int kDims>
struct alignas(16) Partial {
  float sums[kDims];  // of the weighted values
  float max_score, total;
};

__device__ inline float fast_exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

template <int kDims>
class OnlineSoftmax {
 public:
  float sums[kDims / 16][4] = {};  // accumulators of MMAs: two dims, by two heads

  // Turns scores into weights. If the sums so far must shrink, `on_decay` gets the factor of head g.
  template <typename OnDecay>
  __device__ void weigh(float (&scores)[4], OnDecay on_decay) {
    const float highest = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    if (__any_sync(kWholeWarp, highest > max_score_ + kSlack))
      on_decay(raise_max_score(fmaxf(max_score_, max_of_lanes<4>(highest))));
#pragma unroll
    for (float& score : scores) total_ += score = fast_exp2(score - max_score_);
  }

  __device__ void write_totals(Partial<kDims> (&heads)[kBlockHeads]) const {
    const float total = sum_of_lanes<4>(total_);
    if (lane_id() % 4 == 0) heads[lane_id() / 4].max_score = max_score_, heads[lane_id() / 4].total = total;
  }

 private:
  static constexpr float kSlack = 8;  // by which a score may pass `max_score_`, so that sums rarely shrink

  __device__ float raise_max_score(float max_score) {
    const float decay = fast_exp2(max_score_ - max_score);
    max_score_ = max_score, total_ *= decay;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float head_decay = __shfl_sync(kWholeWarp, decay, 4 * (lane_id() % 4 * 2 + i));
#pragma unroll
      for (auto& each : sums) each[i] *= head_decay, each[i + 2] *= head_decay;
    }
    return decay;
  }

  float max_score_ = kNoScore, total_ = 0;  // the total is of this lane's tokens alone
};

}  // namespace narrowcast
