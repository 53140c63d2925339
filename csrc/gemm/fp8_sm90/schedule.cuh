// Assigns tiles to the clusters, round robin. A cluster's blocks take neighbouring N tiles.
#pragma once

#include "gemm/fp8_sm90/block.cuh"

namespace narrowcast {

// A whole warp calls each method.
class Schedule {
 public:
  __device__ explicit Schedule(const Parameters& p)
      : p_(p), tiles_(p.sizes, p.shape), index_(p.tail.tiles + p.cluster()) {}

  template <int kStepM>
  __device__ Tile next(bool in_tail) {
    Tile tile = tiles_.at<kStepM>(in_tail ? p_.tail_tile() : index_);
    tile.first_n += p_.rank() * p_.tile_n;
    if (!in_tail) index_ += p_.clusters();
    return tile;
  }

  // Valid once `next` has run out of tiles.
  __device__ int rows_in_groups() const { return tiles_.rows_in_groups(); }

 private:
  const Parameters& p_;
  TileScheduler tiles_;
  int index_;
};

}  // namespace narrowcast
