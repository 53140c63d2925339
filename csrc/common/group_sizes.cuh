// Turns group sizes into row ranges, on the device. Whatever the sizes hold, the ranges are ordered and
// lie inside the matrix; a size that had to be corrected sets a device error flag.
#pragma once

#include "common/launch.cuh"

namespace narrowcast {

struct GroupSizes {
  Integers sizes;  // without data: one group of all the rows
  int groups;
  int rows;
  ErrorFlags errors;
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
class GroupWindow {
 public:
  int group = lane_id() - kWarpSize;
  int first_row = 0;
  int end_row = 0;

  __device__ explicit GroupWindow(const GroupSizes& all) : all_(all) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead_[i] = size_of_group(lane_id() + i * kWarpSize);
  }

  __device__ int rows_so_far() const { return __shfl_sync(kWholeWarp, end_row, kWarpSize - 1); }

  __device__ bool advance() {
    if (group - lane_id() + kWarpSize >= all_.groups) return false;
    group += kWarpSize;
    const int64_t size = ahead_[0];
#pragma unroll
    for (int i = 1; i < kAhead; ++i) ahead_[i - 1] = ahead_[i];
    ahead_[kAhead - 1] = size_of_group(group + kAhead * kWarpSize);

    const int start = rows_so_far();
    const uint32_t room = all_.rows - start;
    const uint32_t sum = warp_prefix_sum(min(max(size, int64_t(0)), int64_t(room) + 1), room + 1);
    if (blockIdx.x == 0 && size < 0) all_.errors[kNegativeGroupSize] = 1;
    if (blockIdx.x == 0 && sum > room) all_.errors[kGroupsExceedRows] = 1;

    end_row = start + min(sum, room);
    const int previous_end = __shfl_up_sync(kWholeWarp, end_row, 1);
    first_row = lane_id() == 0 ? start : previous_end;
    return true;
  }

 private:
  // Sizes are read this many windows ahead, so that the walk waits for memory once.
  static constexpr int kAhead = 4;

  __device__ int64_t size_of_group(int index) const {
    return index >= all_.groups ? 0 : all_.sizes.data ? all_.sizes[index] : all_.rows;
  }

  const GroupSizes& all_;
  int64_t ahead_[kAhead];
};

}  // namespace narrowcast
