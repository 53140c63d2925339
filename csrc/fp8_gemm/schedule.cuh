// Deals tiles out to the clusters, round robin. A group is cut into equal tiles of tokens, so that one
// row too many makes two half tiles, not a full one and an empty one. Tiles that run at the same time share
// weights and tokens in L2: the order is by group, panel of token tiles, features, token tile.
#pragma once

#include "common/group_sizes.cuh"
#include "common/wgmma.cuh"
#include "fp8_gemm/fp8_gemm.h"

namespace narrowcast {

constexpr int kConsumers = 2;  // warpgroups
constexpr int kTileFeatures = kConsumers * wgmma::kRows;
constexpr int kTileDepth = TensorMap::kRowBytes;

struct alignas(16) Tile {
  int group, first_feature, first_token;
  int tokens;  // zero when there are no more tiles
};

// A whole warp calls each method.
class Schedule {
 public:
  __device__ Schedule(const GroupSizes& sizes, const Tiling& tiling, int features)
      : tiling_(tiling),
        feature_tiles_(ceil_div(features, kTileFeatures * tiling.cluster_size)),
        index_(blockIdx.x / tiling.cluster_size),
        window_(sizes) {}

  __device__ Tile next() {
    while (index_ >= window_end_) {
      if (!window_.advance()) return {};
      token_tiles_ = ceil_div(window_.end_row - window_.first_row, tiling_.tokens);
      group_end_ = window_end_ + warp_prefix_sum(token_tiles_) * feature_tiles_;
      window_end_ = __shfl_sync(kWholeWarp, group_end_, kWarpSize - 1);
    }
    const int owner = __ffs(__ballot_sync(kWholeWarp, index_ < group_end_)) - 1;
    const auto of_owner = [=](int value) { return __shfl_sync(kWholeWarp, value, owner); };
    const int first_row = of_owner(window_.first_row), end_row = of_owner(window_.end_row);
    const int token_tiles = of_owner(token_tiles_);
    const int in_group = index_ - of_owner(group_end_) + token_tiles * feature_tiles_;
    index_ += gridDim.x / tiling_.cluster_size;

    const int panel_start = in_group / (kPanel * feature_tiles_) * kPanel;
    const int panel_width = min(kPanel, token_tiles - panel_start);
    const int in_panel = in_group - panel_start * feature_tiles_;
    const int feature_tile =
        in_panel / panel_width * tiling_.cluster_size + blockIdx.x % tiling_.cluster_size;
    const int tokens = round_up(ceil_div(end_row - first_row, token_tiles), wgmma::kColumnStep);
    const int first_token = first_row + (panel_start + in_panel % panel_width) * tokens;
    return {of_owner(window_.group), feature_tile * kTileFeatures, first_token,
            min(tokens, end_row - first_token)};
  }

 private:
  static constexpr int kPanel = 16;

  const Tiling& tiling_;
  const int feature_tiles_;  // per cluster
  int index_;
  GroupWindow window_;
  int token_tiles_ = 0, group_end_ = 0;  // of this lane's group
  int window_end_ = 0;
};

}  // namespace narrowcast
