// Deals tiles out to the clusters, round robin. A cluster's blocks take neighbouring features.
#pragma once

#include "common/tiles.cuh"
#include "fp8_gemm/fp8_gemm.h"

namespace narrowcast {

constexpr int kConsumers = 2;  // warpgroups
constexpr int kTileFeatures = kConsumers * wgmma::kRows;
constexpr int kTileDepth = TensorMap::kRowBytes;

// A whole warp calls each method.
class Schedule {
 public:
  __device__ Schedule(const GroupSizes& sizes, const TileShape& shape, int cluster_size)
      : tiles_(sizes, shape), log_cluster_(cluster_size - 1), index_(blockIdx.x >> log_cluster_) {}

  __device__ Tile next() {
    Tile tile = tiles_.at(index_);
    tile.first_feature += (blockIdx.x & log_cluster_) * kTileFeatures;
    index_ += gridDim.x >> log_cluster_;
    return tile;
  }

 private:
  TileFinder tiles_;
  const int log_cluster_;  // 0 or 1
  int index_;
};

}  // namespace narrowcast
