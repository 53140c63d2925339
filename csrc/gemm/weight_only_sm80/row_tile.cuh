// Finds the rows of a block's tile.
#pragma once

#include "common/group_sizes.cuh"
#include "gemm/gemm.h"

namespace narrowcast {

// Each group's M is cut into tiles, and so are the rows past the last group. Each slot is a tile of its own.
struct RowTile {
  static constexpr int kNoGroup = -1;

  int group = kNoGroup, first_m = 0, m = 0;
  int first_token;  // differs from the first row only for a slot

  __device__ RowTile(const Gemm& gemm, int index, int tile_m) {
    if (gemm.slots.top_k) {
      const int64_t id = gemm.slots.ids[index];
      if (id < 0) gemm.errors[kNegativeExpertId] = 1;
      if (id >= 0 && id < gemm.groups) group = id;
      first_m = index, m = 1, first_token = small_quotient(index, gemm.slots.top_k);
    } else {
      find({gemm.group_sizes, gemm.groups, gemm.m, gemm.errors}, index, tile_m);
      first_token = first_m;
    }
  }

 private:
  __device__ void find(const GroupSizes& sizes, int index, int tile_m) {
    int end = sizes.rows;
    if (!sizes.sizes.data) {
      group = 0;
    } else {
      GroupWindow window(sizes);
      // Block 0 reports bad sizes, so it reads them all.
      while ((group == kNoGroup || blockIdx.x == 0) && window.advance()) {
        if (group != kNoGroup) continue;
        const int tiles = ceil_div(window.end_row - window.first_row, tile_m),
                  through = warp_prefix_sum(tiles);
        const int owner = __ffs(__ballot_sync(kWholeWarp, index < through)) - 1;
        if (owner < 0) {
          index -= __shfl_sync(kWholeWarp, through, kWarpSize - 1);
          first_m = window.rows_so_far();
        } else {
          index -= __shfl_sync(kWholeWarp, through - tiles, owner);
          group = __shfl_sync(kWholeWarp, window.group, owner);
          first_m = __shfl_sync(kWholeWarp, window.first_row, owner);
          end = __shfl_sync(kWholeWarp, window.end_row, owner);
        }
      }
    }
    first_m += index * tile_m;
    m = min(end - first_m, tile_m);
  }
};

}  // namespace narrowcast
