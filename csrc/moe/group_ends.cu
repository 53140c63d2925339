// Turns group sizes into checked offsets for PyTorch's grouped matmul, which would trust bad ones. One warp,
// with a group to a lane. Bound by its launch.
#include "common/group_sizes.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

__global__ void group_ends_kernel(GroupSizes sizes, int32_t* ends) {
  for (GroupWindow window(sizes); window.advance();) {
    if (window.group < sizes.groups) ends[window.group] = window.end_row;
  }
}

}  // namespace

void group_ends(Integers sizes, int groups, int rows, int32_t* ends, ErrorFlags errors, Stream stream) {
  launch(group_ends_kernel, {1, kWarpSize}, stream, GroupSizes{sizes, groups, rows, errors}, ends);
}

}  // namespace narrowcast
