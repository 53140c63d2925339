// Deals tiles out to the blocks, round robin. The odd tiles, which would leave a last wave part empty, come
// first. Each is split along its depth among neighbouring blocks, whose exchange the next tile's loads then
// hide.
#pragma once

#include "common/tiles.cuh"

namespace narrowcast {

struct Task {
  Tile tile;
  int first_step, end_step;
  int part, parts;
};

struct Split {
  int odd_tiles, parts;

  __host__ __device__ static Split of(uint32_t tiles, uint32_t blocks, int most_parts) {
    const uint32_t odd_tiles = tiles % blocks;
    return {int(odd_tiles), odd_tiles ? min(int(blocks / odd_tiles), most_parts) : 1};
  }

  // This block's first task, but for its tile, of which the index is returned.
  __device__ int first_task(int steps, Task& task) const {
    if (blockIdx.x >= odd_tiles * parts) {
      task = {{}, 0, steps, 0, 1};
      return odd_tiles + blockIdx.x;
    }
    const int index = small_quotient(blockIdx.x, parts), part = blockIdx.x - index * parts;
    task = {{}, small_quotient(part * steps, parts), small_quotient((part + 1) * steps, parts), part, parts};
    return index;
  }
};

// For groups, whose sizes the host does not know. Bad sizes miscount, but alike in every block, which costs
// only balance.
__device__ inline Split split_groups(const GroupSizes& sizes, const TileShape& shape, int most_parts) {
  uint32_t token_tiles = 0;
#pragma unroll 4
  for (int group = lane_id(); group < sizes.groups; group += kWarpSize) {
    token_tiles += small_quotient(sizes.sizes[group] + shape.tokens - 1, shape.tokens);
  }
  return Split::of(__reduce_add_sync(kWholeWarp, token_tiles) * shape.feature_tiles, gridDim.x, most_parts);
}

}  // namespace narrowcast
