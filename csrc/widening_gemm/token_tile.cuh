#pragma once

#include "common/gemm.h"
#include "common/group_sizes.cuh"

namespace narrowcast {

// Each group's rows are cut into tiles, and the rows past the last group likewise. A slot is a tile of its
// own.
struct TokenTile {
  static constexpr int kNoGroup = -1;

  int group = kNoGroup, first = 0, count = 0;
  int first_token;  // differs from the first row only for a slot

  __device__ TokenTile(const Gemm& gemm, int index, int tokens) {
    if (gemm.slots.top_k) {
      const int64_t id = gemm.slots.ids[index];
      if (id < 0) gemm.faults[kNegativeExpertId] = 1;
      if (id >= 0 && id < gemm.groups) group = id;
      first = index, count = 1, first_token = small_quotient(index, gemm.slots.top_k);
    } else {
      find({gemm.group_sizes, gemm.groups, gemm.rows, gemm.faults}, index, tokens);
      first_token = first;
    }
  }

 private:
  __device__ void find(const GroupSizes& sizes, int index, int tokens) {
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
