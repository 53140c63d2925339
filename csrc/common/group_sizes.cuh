// Turns group sizes into row ranges, on the device. Whatever the sizes hold, the ranges are ordered and
// lie inside the matrix; a size that had to be corrected raises a fault.
#pragma once

#include "common/launch.cuh"

namespace narrowcast {

struct GroupSizes {
  Integers sizes;  // without data: one group of all the rows
  int groups;
  int rows;
  FaultFlags faults;
};

// The sum of `value` over this lane and those before it, saturating at `limit`.
__device__ inline uint32_t warp_prefix_sum(uint32_t value, uint32_t limit = INT32_MAX) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t before = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_id() >= distance) value = min(value + before, limit);
  }
  return value;
}

// A whole warp walks the groups 32 at a time, a group to a lane. Lanes past the last group are empty.
struct GroupWindow {
  int group = lane_id() - kWarpSize;
  int first_row = 0;
  int end_row = 0;

  __device__ int rows_so_far() const { return __shfl_sync(kWholeWarp, end_row, kWarpSize - 1); }

  __device__ bool advance(const GroupSizes& all) {
    if (group - lane_id() + kWarpSize >= all.groups) return false;
    group += kWarpSize;
    const int64_t size = group >= all.groups ? 0 : all.sizes.data ? all.sizes[group] : all.rows;
    const int start = rows_so_far();
    const uint32_t room = all.rows - start;
    const uint32_t sum = warp_prefix_sum(min(max(size, int64_t(0)), int64_t(room) + 1), room + 1);
    if (blockIdx.x == 0 && size < 0) all.faults[kNegativeGroupSize] = 1;
    if (blockIdx.x == 0 && sum > room) all.faults[kGroupsExceedRows] = 1;

    end_row = start + min(sum, room);
    const int previous_end = __shfl_up_sync(kWholeWarp, end_row, 1);
    first_row = lane_id() == 0 ? start : previous_end;
    return true;
  }
};

}  // namespace narrowcast
