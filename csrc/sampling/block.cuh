// The shared memory of the block that chooses a row's token, and its sums. A thread stands for a chunk, a bin
// or a listed token. Every thread must make each call.
#pragma once

#include "common/reduce.cuh"
#include "sampling/keys.cuh"
#include "sampling/row.cuh"

namespace narrowcast {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
constexpr int kMaxRanked = 128;  // tokens that are compared each with each
static_assert(kThreads == kMaxChunks && kThreads == kBins && kWarps == kWarpSize, "a thread to each");

// A count, or a sum of weights in fixed point. Integers add up to the same in any order.
using Mass = unsigned long long;
constexpr float kUnitMass = 0x1p36f;  // of the likeliest token

struct Found {
  int thread;
  Mass rest;  // of the target, past the threads before
};

struct Shared {
  float chunk_max[kMaxChunks], warp_max[kWarps];
  uint32_t bins[2][kBins];  // low and high words, since shared memory has no 64-bit atomic add
  Key list[kThreads], selected;
  Mass masses[kMaxRanked], warp_sums[kWarps];
  int listed;
  Found found;
};

static __shared__ Shared shared;

__device__ inline float block_max(float value) {
  value = team_max(value, kWarpSize);
  if (lane_id() == 0) shared.warp_max[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return team_max(shared.warp_max[lane_id()], kWarpSize);
}

__device__ inline Mass sum_up_to_lane(Mass value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Mass lower = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

// A thread's part of the running sum over all threads.
struct Prefix {
  Mass before, own, total;

  // Whether the running sum passes `target` here. A target past the total stands for its end.
  __device__ bool passes(Mass target) const { return min(target, total - 1) - before < own; }
};

static __device__ __noinline__ Prefix scan(Mass own) {
  const int warp = threadIdx.x / kWarpSize;
  const Mass in_warp = sum_up_to_lane(own);
  if (lane_id() == kWarpSize - 1) shared.warp_sums[warp] = in_warp;
  __syncthreads();
  if (warp == 0) shared.warp_sums[lane_id()] = sum_up_to_lane(shared.warp_sums[lane_id()]);
  __syncthreads();
  const Prefix prefix{(warp ? shared.warp_sums[warp - 1] : 0) + in_warp - own, own,
                      shared.warp_sums[kWarps - 1]};
  __syncthreads();
  return prefix;
}

// The total must not be 0.
__device__ inline Found find(Prefix prefix, Mass target) {
  if (prefix.passes(target)) shared.found = {int(threadIdx.x), target - prefix.before};
  __syncthreads();
  return shared.found;
}

__device__ inline void add_to_bin(int bin, Mass mass) {
  const uint32_t low = mass, sum = atomicAdd(&shared.bins[0][bin], low) + low;
  if (const uint32_t high = uint32_t(mass >> 32) + (sum < low)) atomicAdd(&shared.bins[1][bin], high);
}

// Runs `fill`, which calls add_to_bin, and returns this thread's bin.
template <typename Fill>
__device__ Mass histogram(Fill fill) {
  shared.bins[0][threadIdx.x] = shared.bins[1][threadIdx.x] = 0;
  __syncthreads();
  fill();
  __syncthreads();
  return Mass(shared.bins[1][threadIdx.x]) << 32 | shared.bins[0][threadIdx.x];
}

}  // namespace narrowcast
