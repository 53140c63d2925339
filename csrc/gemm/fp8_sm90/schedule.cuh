// Assigns tiles to the clusters, round robin. A cluster's blocks take neighbouring N tiles.
#pragma once

#include "gemm/fp8_sm90/block.cuh"

namespace narrowcast {

// A whole warp calls each method.
class Schedule {
 public:
  __device__ explicit Schedule(const Parameters& p)
      : p_(p), tiles_(p.sizes, p.shape), index_(blockIdx.x >> log_cluster()) {}

  template <int kStepM>
  __device__ Tile next() {
    Tile tile = tiles_.at<kStepM>(index_);
    tile.first_n += p_.rank() * p_.tile_n;
    index_ += gridDim.x >> log_cluster();
    return tile;
  }

  // Valid once `next` has run out of tiles.
  __device__ int rows_in_groups() const { return tiles_.rows_in_groups(); }

 private:
  __device__ int log_cluster() const { return p_.tiling.cluster_size - 1; }

  const Parameters& p_;
  TileScheduler tiles_;
  int index_;
};

}  // namespace narrowcast
