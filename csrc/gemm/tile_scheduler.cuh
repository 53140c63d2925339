// The tile scheduler of a grouped GEMM on Hopper: it maps a tile's index to its group and position.
//
// A group's M is cut into equal tiles, so that one row too many makes two half tiles, not a full one and an
// empty one. Tiles that run at the same time share weights and tokens in L2: the order is by group, panel of
// M tiles, N tile, M tile.
#pragma once

#include "common/group_sizes.cuh"
#include "common/ptx/wgmma.cuh"
#include "gemm/gemm.h"

namespace narrowcast {

struct alignas(16) Tile {
  int group, first_n, first_m;
  int m;  // zero past the last tile
};

// The largest tile, and how many of them span N.
struct TileShape {
  int m, n, n_tiles;
};

// A whole warp calls each method.
class TileScheduler {
 public:
  static constexpr int kPanel = 16;  // M tiles

  __device__ TileScheduler(const GroupSizes& sizes, const TileShape& shape)
      : sizes_(sizes), shape_(shape), window_(sizes) {}

  // `index` must not decrease from call to call. A group's tiles start at multiples of kStepM.
  template <int kStepM = wgmma::kColumnStep>
  __device__ Tile at(int index) {
    int group = 0, first_row = 0, end_row = sizes_.rows, m_tiles, in_group = index;
    if (!sizes_.sizes.data) {
      m_tiles = end_row <= shape_.m ? 1 : ceil_div(end_row, shape_.m);
      if (index >= m_tiles * shape_.n_tiles) return {};
    } else {
      while (index >= window_end_) {
        if (!window_.advance()) return {};
        m_tiles_ = ceil_div(window_.end_row - window_.first_row, shape_.m);
        group_end_ = window_end_ + warp_prefix_sum(m_tiles_) * shape_.n_tiles;
        window_end_ = __shfl_sync(kWholeWarp, group_end_, kWarpSize - 1);
      }
      const int owner = __ffs(__ballot_sync(kWholeWarp, index < group_end_)) - 1;
      const auto of_owner = [=](int value) { return __shfl_sync(kWholeWarp, value, owner); };
      group = of_owner(window_.group), m_tiles = of_owner(m_tiles_);
      first_row = of_owner(window_.first_row), end_row = of_owner(window_.end_row);
      in_group = index - of_owner(group_end_) + m_tiles * shape_.n_tiles;
    }
    // A small group is bound by the latency of its first load, so it skips the divisions.
    if (m_tiles == 1) return {group, in_group * shape_.n, first_row, end_row - first_row};

    const int panel_start = in_group / (kPanel * shape_.n_tiles) * kPanel;
    const int panel_width = min(kPanel, m_tiles - panel_start);
    const int in_panel = in_group - panel_start * shape_.n_tiles;
    const int m_tile = panel_start + in_panel % panel_width, steps = ceil_div(end_row - first_row, kStepM);
    const int short_steps = steps / m_tiles, long_tiles = steps % m_tiles;
    const int first_m = first_row + (m_tile * short_steps + min(m_tile, long_tiles)) * kStepM;
    const int tile_m = (short_steps + (m_tile < long_tiles)) * kStepM;
    return {group, in_panel / panel_width * shape_.n, first_m, min(tile_m, end_row - first_m)};
  }

  // Valid once `at` has run out of tiles.
  __device__ int rows_in_groups() const { return sizes_.sizes.data ? window_.rows_so_far() : sizes_.rows; }

 private:
  const GroupSizes& sizes_;
  const TileShape& shape_;
  GroupWindow window_;
  int m_tiles_ = 0, group_end_ = 0;  // of this lane's group
  int window_end_ = 0;
};

// The TMA map of the weights. With a gated activation it is for load_5d, and a box holds `run` gate rows,
// their `run` up rows, and so on.
inline TensorMap map_codes(const Gemm& gemm, int64_t row_bytes, int box_bytes, int box_rows, int run) {
  const TensorMap::Axis bytes{row_bytes, 1, box_bytes}, groups{gemm.groups, gemm.n * row_bytes};
  if (!gemm.gated()) return {gemm.codes, {bytes, {gemm.n, row_bytes, box_rows}, groups}};
  const int64_t to_up = gemm.activation.row_of(1) * row_bytes,
                to_next = gemm.activation.row_of(2) * row_bytes;
  return {gemm.codes,
          {bytes,
           {run, to_next, run},
           {2, to_up, 2},
           {gemm.n / (2 * run), run * to_next, box_rows / (2 * run)},
           groups}};
}

// Zeroes the output's rows in no group. `threads` of every block call this. A row is a whole number of
// Vectors.
template <typename Vector>
__device__ void zero_rows_from(int first_row, const Gemm& gemm, int width, int thread, int threads) {
  const int64_t row_vectors = width / int(sizeof(Vector) / 2);
#pragma unroll 1
  for (int64_t i = first_row * row_vectors + blockIdx.x * threads + thread; i < gemm.m * row_vectors;
       i += gridDim.x * threads) {
    static_cast<Vector*>(gemm.output)[i] = {};
  }
}

}  // namespace narrowcast
