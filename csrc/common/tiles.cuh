// Numbers the tiles of a grouped GEMM. A group is cut into equal tiles of tokens, so that one row too many
// makes two half tiles, not a full one and an empty one. Tiles that run at the same time share weights and
// tokens in L2: the order is by group, panel of token tiles, features, token tile.
#pragma once

#include "common/gemm.h"
#include "common/group_sizes.cuh"
#include "common/wgmma.cuh"

namespace narrowcast {

struct alignas(16) Tile {
  int group, first_feature, first_token;
  int tokens;  // zero past the last tile
};

// The largest tile, and how many of them span the features.
struct TileShape {
  int tokens, features, feature_tiles;
};

// A whole warp calls each method.
class TileFinder {
 public:
  static constexpr int kPanel = 16;  // token tiles

  __device__ TileFinder(const GroupSizes& sizes, const TileShape& shape)
      : sizes_(sizes), shape_(shape), window_(sizes) {}

  // `index` must not fall from call to call.
  __device__ Tile at(int index) {
    int group = 0, first_row = 0, end_row = sizes_.rows, token_tiles, in_group = index;
    if (!sizes_.sizes.data) {
      token_tiles = end_row <= shape_.tokens ? 1 : ceil_div(end_row, shape_.tokens);
      if (index >= token_tiles * shape_.feature_tiles) return {};
    } else {
      while (index >= window_end_) {
        if (!window_.advance()) return {};
        token_tiles_ = ceil_div(window_.end_row - window_.first_row, shape_.tokens);
        group_end_ = window_end_ + warp_prefix_sum(token_tiles_) * shape_.feature_tiles;
        window_end_ = __shfl_sync(kWholeWarp, group_end_, kWarpSize - 1);
      }
      const int owner = __ffs(__ballot_sync(kWholeWarp, index < group_end_)) - 1;
      const auto of_owner = [=](int value) { return __shfl_sync(kWholeWarp, value, owner); };
      group = of_owner(window_.group), token_tiles = of_owner(token_tiles_);
      first_row = of_owner(window_.first_row), end_row = of_owner(window_.end_row);
      in_group = index - of_owner(group_end_) + token_tiles * shape_.feature_tiles;
    }
    // Thin groups wait for their first load, and so are spared the divisions.
    if (token_tiles == 1) return {group, in_group * shape_.features, first_row, end_row - first_row};

    const int panel_start = in_group / (kPanel * shape_.feature_tiles) * kPanel;
    const int panel_width = min(kPanel, token_tiles - panel_start);
    const int in_panel = in_group - panel_start * shape_.feature_tiles;
    const int tokens = round_up(ceil_div(end_row - first_row, token_tiles), wgmma::kColumnStep);
    const int first_token = first_row + (panel_start + in_panel % panel_width) * tokens;
    return {group, in_panel / panel_width * shape_.features, first_token, min(tokens, end_row - first_token)};
  }

  // Once `at` has run out of tiles.
  __device__ int rows_in_groups() const { return sizes_.sizes.data ? window_.rows_so_far() : sizes_.rows; }

 private:
  const GroupSizes& sizes_;
  const TileShape& shape_;
  GroupWindow window_;
  int token_tiles_ = 0, group_end_ = 0;  // of this lane's group
  int window_end_ = 0;
};

// With a gate, the map is for load_folded, and a box holds `run` gates, their `run` partners, and so on.
inline TensorMap map_codes(const Gemm& gemm, int64_t row_bytes, int box_bytes, int box_rows, int run) {
  const TensorMap::Axis bytes{row_bytes, 1, box_bytes}, groups{gemm.groups, gemm.features * row_bytes};
  if (!gemm.gate.partner) return {gemm.codes, {bytes, {gemm.features, row_bytes, box_rows}, groups}};
  const int64_t to_partner = gemm.gate.row_of(1) * row_bytes, to_next = gemm.gate.row_of(2) * row_bytes;
  return {gemm.codes,
          {bytes,
           {run, to_next, run},
           {2, to_partner, 2},
           {gemm.features / (2 * run), run * to_next, box_rows / (2 * run)},
           groups}};
}

// `threads` of every block call this. A row of the output is a whole number of Vectors.
template <typename Vector>
__device__ void zero_rows_from(int first_row, const Gemm& gemm, int thread, int threads) {
  const int64_t row_vectors = gemm.outputs() / int(sizeof(Vector) / 2);
#pragma unroll 1
  for (int64_t i = first_row * row_vectors + blockIdx.x * threads + thread; i < gemm.rows * row_vectors;
       i += gridDim.x * threads) {
    static_cast<Vector*>(gemm.output)[i] = {};
  }
}

}  // namespace narrowcast
