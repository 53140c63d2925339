// Cuts each group's rows into chunks of kChunkRows, and writes their table. One warp, with a group to a lane.
// Bound by its launch.
#include "common/group_sizes.cuh"
#include "fp8_cast_sm90/fp8_cast.h"

namespace narrowcast {
namespace {

__global__ void cut_into_chunks_kernel(GroupSizes sizes, int32_t* firsts, RowChunk* chunks, int max_chunks) {
  int taken = 0;
  for (GroupWindow window(sizes); window.advance();) {
    const bool real = window.group < sizes.groups;
    const int count = real ? max(ceil_div(window.end_row - window.first_row, kChunkRows), 1) : 0;
    const int end = taken + warp_prefix_sum(count), first = end - count;
    if (real) firsts[window.group] = first;
    for (int number = 0; number < count; ++number) {
      const int row = window.first_row + number * kChunkRows;
      chunks[first + number] = {window.group, row, min(window.end_row - row, kChunkRows), number};
    }
    taken = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
  }
  if (lane_id() == 0) firsts[sizes.groups] = taken;
  for (int spare = taken + lane_id(); spare < max_chunks; spare += kWarpSize) chunks[spare] = {-1};
}

}  // namespace

void cut_into_chunks(Integers sizes, int groups, int rows, ErrorFlags errors, int32_t* firsts,
                     RowChunk* chunks, int max_chunks, Stream stream) {
  launch(cut_into_chunks_kernel, {1, kWarpSize}, stream, GroupSizes{sizes, groups, rows, errors}, firsts,
         chunks, max_chunks);
}

}  // namespace narrowcast
