// Assigns tiles to the blocks, round robin. The tail tiles, which would leave a last wave partly empty, come
// first. Each is split along K among neighbouring blocks, and the next tile's loads then hide the reduction.
#pragma once

#include "gemm/tile_scheduler.cuh"

namespace narrowcast {

struct Task {
  Tile tile;
  int first_step, end_step;
  int split, splits;
  int gemm;  // of those in the launch
};

struct SplitK {
  int tail_tiles, splits;

  __host__ __device__ static SplitK of(uint32_t tiles, uint32_t blocks, int max_splits) {
    const uint32_t tail_tiles = tiles % blocks;
    return {int(tail_tiles), tail_tiles ? min(int(blocks / tail_tiles), max_splits) : 1};
  }

  // Fills in this block's first task, except for its tile, whose index it returns.
  __device__ int first_task(int steps, Task& task) const {
    if (blockIdx.x >= tail_tiles * splits) {
      task = {{}, 0, steps, 0, 1};
      return tail_tiles + blockIdx.x;
    }
    const int index = small_quotient(blockIdx.x, splits), split = blockIdx.x - index * splits;
    task = {{},
            small_quotient(split * steps, splits),
            small_quotient((split + 1) * steps, splits),
            split,
            splits};
    return index;
  }
};

// The split for groups, whose sizes the host does not know. Bad sizes give a wrong count of tiles, but the
// same in every block, which costs only balance.
__device__ inline SplitK split_groups(const GroupSizes& sizes, const TileShape& shape, int max_splits) {
  uint32_t m_tiles = 0;
#pragma unroll 4
  for (int group = lane_id(); group < sizes.groups; group += kWarpSize) {
    m_tiles += small_quotient(sizes.sizes[group] + shape.m - 1, shape.m);
  }
  return SplitK::of(__reduce_add_sync(kWholeWarp, m_tiles) * shape.n_tiles, gridDim.x, max_splits);
}

}  // namespace narrowcast
