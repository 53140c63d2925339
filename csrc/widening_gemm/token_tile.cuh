#pragma once

#include "common/group_sizes.cuh"

namespace narrowcast {

// Each group's rows are cut into tiles, and the rows past the last group likewise.
struct TokenTile {
  static constexpr int kNoGroup = -1;

  int group = kNoGroup, first = 0, count = 0;

  __device__ TokenTile(const GroupSizes& sizes, int index, int tokens) {
    int end = sizes.rows;
    if (!sizes.sizes.data) {
      group = 0;
    } else {
      GroupWindow window(sizes);
      // Block 0 reports bad sizes, so it reads them all.
      while ((group == kNoGroup || blockIdx.x == 0) && window.advance()) {
        if (group != kNoGroup) continue;
        const int tiles = ceil_div(window.end_row - window.first_row, tokens),
                  through = warp_prefix_sum(tiles);
        const int owner = __ffs(__ballot_sync(kWholeWarp, index < through)) - 1;
        if (owner < 0) {
          index -= __shfl_sync(kWholeWarp, through, kWarpSize - 1);
          first = window.rows_so_far();
        } else {
          index -= __shfl_sync(kWholeWarp, through - tiles, owner);
          group = __shfl_sync(kWholeWarp, window.group, owner);
          first = __shfl_sync(kWholeWarp, window.first_row, owner);
          end = __shfl_sync(kWholeWarp, window.end_row, owner);
        }
      }
    }
    first += index * tokens;
    count = min(end - first, tokens);
  }
};

}  // namespace narrowcast
