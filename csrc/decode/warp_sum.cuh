// Sums across the lanes of a warp, and across the warps of a block. Every thread gets the same bits.
#pragma once

#include "common/launch.cuh"

namespace narrowcast {

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// A block calls this once, with whole warps.
__device__ inline float block_sum(float value) {
  __shared__ float sums[kWarpSize];
  value = warp_sum(value);
  if (lane_id() == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / kWarpSize ? sums[lane_id()] : 0);
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

}  // namespace narrowcast
