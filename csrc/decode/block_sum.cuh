// Sums across a block. Every thread gets the same bits.
#pragma once

#include "common/attention/lanes.cuh"

namespace narrowcast {

// A block calls this once, with whole warps.
__device__ inline float block_sum(float value) {
  __shared__ float sums[kWarpSize];
  value = sum_of_lanes(value);
  if (lane_id() == 0) sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return sum_of_lanes(lane_id() < blockDim.x / kWarpSize ? sums[lane_id()] : 0);
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

}  // namespace narrowcast
