// The first launch: each chunk's maximum and sum of weights, with a warp to a chunk. It is the one pass that
// must read all logits, so it spreads a row over the GPU. Bound by memory.
#include "common/launch_early.cuh"
#include "common/reduce.cuh"
#include "sampling/row.cuh"

namespace narrowcast {
namespace {

constexpr int kWarps = 4;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    summarize_kernel(SamplingProblem problem, Divisor chunks) {
  launch_dependent_grid();
  wait_for_previous_grid();
  const int64_t warp = global_thread() / kWarpSize;
  const auto [row, chunk] = chunks.divide(warp);
  if (row >= problem.logits.rows) return;

  const float scale = problem.params->warpers.scale;
  float logits[kLaneTokens], max = -INFINITY, sum = 0;
  Row<T>(problem, row).load(chunk * kChunkTokens + lane_id() * kLaneTokens, logits);
#pragma unroll
  for (float logit : logits) max = max_or_nan(max, logit);
  max = team_max(max, kWarpSize);
#pragma unroll
  for (float logit : logits) sum += weight_of(logit, max, scale);
  sum = sum_over_lanes(sum);
  if (lane_id() == 0) problem.summaries[warp] = {max, max == -INFINITY ? 0 : sum};
}

}  // namespace

void summarize_chunks(const SamplingProblem& problem, Stream stream) {
  const int64_t chunks = ceil_div(problem.logits.vocabulary, kChunkTokens);
  with_dtype(problem.logits.dtype, [&]<typename T>(T) {
    launch_early(summarize_kernel<T>, {ceil_div(problem.logits.rows * chunks, kWarps), kWarps * kWarpSize},
                 stream, problem, Divisor(chunks));
  });
}

}  // namespace narrowcast
