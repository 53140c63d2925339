// Deals tiles out to the blocks, round robin. The tiles that would leave a last wave half empty come first,
// each split along its depth among neighbouring blocks, whose exchange the next tile's loads then hide.
#pragma once

#include "common/tiles.cuh"

namespace narrowcast {

struct Task {
  Tile tile;
  int first_step, steps;
  int part, parts;
};

// A whole warp calls each method.
class Schedule {
 public:
  __device__ Schedule(const GroupSizes& sizes, const TileShape& shape, int most_parts, int steps)
      : tiles_(sizes, shape), steps_(steps) {
    // Bad sizes miscount, but alike in every block, which costs only balance.
    uint32_t token_tiles = 0;
#pragma unroll 4
    for (int group = lane_id(); most_parts > 1 && group < sizes.groups; group += kWarpSize) {
      token_tiles += ceil_div(uint32_t(sizes.sizes.data ? sizes.sizes[group] : sizes.rows), shape.tokens);
    }
    const uint32_t odd_tiles = __reduce_add_sync(kWholeWarp, token_tiles) * shape.feature_tiles % gridDim.x;
    parts_ = odd_tiles ? min(gridDim.x / odd_tiles, most_parts) : 1;
    index_ = odd_tiles + blockIdx.x;
    if (blockIdx.x >= odd_tiles * parts_) parts_ = 0;
  }

  __device__ Task next() {
    const int parts = max(parts_, 1), part = blockIdx.x % parts;
    const int index = parts_ ? blockIdx.x / parts : index_;
    if (!parts_) index_ += gridDim.x;
    parts_ = 0;
    const int first_step = part * steps_ / parts;
    return {tiles_.at(index), first_step, (part + 1) * steps_ / parts - first_step, part, parts};
  }

  __device__ int rows_in_groups() const { return tiles_.rows_in_groups(); }

 private:
  TileFinder tiles_;
  const int steps_;
  int parts_;  // of the odd tile that this block has yet to take, or zero
  int index_;  // of its next other tile
};

}  // namespace narrowcast
