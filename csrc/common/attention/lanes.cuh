// Sums and maxima across each aligned team of a warp's lanes.
#pragma once

#include "common/launch.cuh"

namespace narrowcast {

template <int kLanes = kWarpSize, typename Combine>
__device__ float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

template <int kLanes = kWarpSize>
__device__ float sum_of_lanes(float value) {
  return across_lanes<kLanes>(value, [](float a, float b) { return a + b; });
}

template <int kLanes = kWarpSize>
__device__ float max_of_lanes(float value) {
  return across_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace narrowcast
