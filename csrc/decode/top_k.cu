// A router's choice of experts. A block takes a token, and a thread an expert. Each thread counts the experts
// of its warp that beat its own, and the best k of each warp then do the same among themselves.
#include "common/dtype.cuh"
#include "common/launch_early.cuh"
#include "decode/block_sum.cuh"
#include "decode/decode.h"

namespace narrowcast {

// An integer in the order of the floats, NaN included, so that the ranks are always a permutation.
__device__ inline int ordered(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

// The place of keys[own] in falling order. Of equal keys, the first comes first.
__device__ inline int rank_of(const int* keys, int count, int own) {
  const int key = keys[own];
  int rank = 0;
#pragma unroll 16
  for (int i = 0; i < count; ++i) rank += i < own ? keys[i] >= key : keys[i] > key;
  return rank;
}

// Whether an expert's group is among the best, by the sum of each group's two best scores.
__device__ inline bool is_in_top_group(const TopK& args, int expert, float score, float* scores,
                                       int* group_keys) {
  const int size = args.experts / args.groups;
  scores[expert] = score;
  __syncthreads();
  if (expert < args.groups) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = expert * size; i < (expert + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, scores[i]));
      best = fmaxf(best, scores[i]);
    }
    group_keys[expert] = ordered(best + second);
  }
  __syncthreads();
  const int rank = rank_of(group_keys, args.groups, min(expert / size, args.groups - 1));
  __syncthreads();  // the caller uses both arrays again
  return rank < args.top_groups;
}

__device__ inline float block_max(float value) {
  __shared__ int maxima[kWarpSize];
  const int key = __reduce_max_sync(kWholeWarp, ordered(value));
  if (lane_id() == 0) maxima[threadIdx.x / kWarpSize] = key;
  __syncthreads();
  const int top = __reduce_max_sync(kWholeWarp, maxima[lane_id() < blockDim.x / kWarpSize ? lane_id() : 0]);
  return __int_as_float(ordered(__int_as_float(top)));
}

__global__ void top_k_kernel(const TopK args) {
  __shared__ __align__(16) int keys[kMaxExperts], finalists[kMaxExperts];
  __shared__ float chosen[kMaxExperts];
  launch_dependent_grid();
  const int expert = threadIdx.x;
  const bool exists = expert < args.experts;
  const float correction =
      exists && args.correction ? load_value(args.correction, args.correction_dtype, expert) : 0;

  wait_for_previous_grid();
  const float logit = exists ? args.logits[int64_t(blockIdx.x) * args.experts + expert] : -INFINITY;
  float score;
  if (args.sigmoid) {
    score = 1 / (1 + expf(-logit));
  } else {
    score = expf(logit - block_max(logit));
    score /= block_sum(score);
  }
  // Scores can round to the same number where their logits differ.
  const float merit = args.correction ? score + correction : logit;
  const bool is_eligible =
      args.groups == 1 || is_in_top_group(args, expert, score + correction, chosen, finalists);
  keys[expert] = exists ? ordered(is_eligible ? merit : -INFINITY) : INT32_MIN;
  __syncwarp();
  const int in_warp = rank_of(keys + expert - lane_id(), kWarpSize, lane_id()), kept = min(args.k, kWarpSize);
  const int place = expert / kWarpSize * kept + in_warp;
  if (in_warp < kept) finalists[place] = keys[expert];
  __syncthreads();
  const int rank = in_warp < kept ? rank_of(finalists, blockDim.x / kWarpSize * kept, place) : args.k;
  if (rank < args.k) chosen[rank] = score;
  __syncthreads();
  if (rank >= args.k) return;

  float total = 1e-20f;
  for (int i = 0; i < args.k; ++i) total += chosen[i];
  const int64_t slot = int64_t(blockIdx.x) * args.k + rank;
  args.ids[slot] = expert < args.first_expert ? args.experts : expert - args.first_expert;
  args.weights[slot] = (args.normalizes ? score / total : score) * args.scale;
}

void top_k(const TopK& args, Stream stream) {
  launch_early(top_k_kernel, {args.tokens, round_up(args.experts, kWarpSize)}, stream, args);
}

}  // namespace narrowcast
