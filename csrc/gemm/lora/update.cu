// Both of LoRA's GEMMs, and the addition to the base layer's output, in one pass.
//
// A block takes 16 rows of one group. Its warps first share K, and add up their sums in shared memory; then
// they share N. It is bound by reading x, and by reading and writing y.
#include "gemm/lora/fragments.cuh"
#include "gemm/lora/lora.h"
#include "gemm/tile_scheduler.cuh"

namespace narrowcast {
namespace {

constexpr int kTileM = 16, kWarps = 8, kThreads = kWarps * kWarpSize;

using InnerPairs = uint32_t[kTileM][kMaxRank / 2 + 4];  // padded against bank conflicts

// Eight ranks of the tile's `inner`. A lane's 8 neighbours along K stand in for its 4 + 4 of two MMAs, in
// both operands.
template <DType kDType>
__device__ void shrink(const LoraShape& shape, const LoraUpdate& p, const Tile& tile, int first_rank,
                       InnerPairs& inner) {
  __shared__ float2 partial[kWarps][kTileM][kRankStep / 2];
  const int warp = threadIdx.x / kWarpSize, g = lane_id() / 4, q = lane_id() % 4,
            end_row = tile.first_m + tile.m;
  const uint16_t* factor = p.first + int64_t(tile.group) * shape.rank * p.k;
  float sums[4] = {};
#pragma unroll 4
  for (int first = 32 * warp; first < p.k; first += 32 * kWarps) {
    const Eight upper = load_eight(p.x, tile.first_m + g, end_row, first + 8 * q, p.k);
    const Eight lower = load_eight(p.x, tile.first_m + g + 8, end_row, first + 8 * q, p.k);
    const Eight weights = load_eight(factor, first_rank + g, shape.rank, first + 8 * q, p.k);
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      mma<kDType>(sums, {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}, weights.at[i],
                  weights.at[i + 1]);
  }
  partial[warp][g][q] = {sums[0], sums[1]};
  partial[warp][g + 8][q] = {sums[2], sums[3]};
  __syncthreads();
  if (const int row = threadIdx.x / 4; row < kTileM) {
    float2 total = {};
    for (const auto& of_warp : partial) total.x += of_warp[row][q].x, total.y += of_warp[row][q].y;
    const uint32_t pair = pack_pair(kDType, p.scaling * total.x, p.scaling * total.y);
    inner[row][first_rank / 2 + q] = pair;
    const int64_t index = int64_t(tile.first_m + row) * round_up(shape.rank, kRankStep) + first_rank;
    if (row < tile.m) reinterpret_cast<uint32_t*>(p.inner + index)[q] = pair;
  }
  __syncthreads();
}

// Adds to 64 columns of the tile. MMA i takes column i of each 8, so a lane ends up with 16 neighbours of two
// rows.
template <DType kDType>
__device__ void expand(const LoraShape& shape, const LoraUpdate& p, const Tile& tile, int first_n,
                       const InnerPairs& inner) {
  const int g = lane_id() / 4, q = lane_id() % 4, end_row = tile.first_m + tile.m;
  const auto row_of = [&](int piece) { return tile.first_m + g + piece / 2 * 8; };
  const auto column_of = [&](int piece) { return first_n + 16 * q + piece % 2 * 8; };
  Eight pieces[4];
#pragma unroll
  for (int piece = 0; piece < 4; ++piece)
    pieces[piece] = load_eight(p.y, row_of(piece), end_row, column_of(piece), p.n);

  const uint16_t* factor = p.second + int64_t(tile.group) * shape.rank * p.n;
  float sums[8][4] = {};
  for (int first = 0; first < shape.rank; first += kRankStep) {
    const Eight even = load_eight(factor, first + 2 * q, shape.rank, first_n + 8 * g, p.n);
    const Eight odd = load_eight(factor, first + 2 * q + 1, shape.rank, first_n + 8 * g, p.n);
    const uint32_t a[] = {inner[g][first / 2 + q], inner[g + 8][first / 2 + q], 0, 0};
#pragma unroll
    for (int i = 0; i < 8; ++i) mma<kDType>(sums[i], a, column_pair(even, odd, i), 0);
  }
#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 base = unpack_pair(kDType, pieces[piece].at[i]);
      pieces[piece].at[i] = pack_pair(kDType, base.x + sums[2 * i][piece], base.y + sums[2 * i + 1][piece]);
    }
    if (row_of(piece) < end_row && column_of(piece) < p.n)
      *reinterpret_cast<Eight*>(p.y + int64_t(row_of(piece)) * p.n + column_of(piece)) = pieces[piece];
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 2) lora_update_kernel(LoraShape shape, LoraUpdate p) {
  __shared__ InnerPairs inner;
  const GroupSizes sizes{shape.group_sizes, shape.groups, shape.m, shape.errors};
  const TileShape tile_shape{kTileM, 0, 1};
  const Tile tile = TileScheduler(sizes, tile_shape).at<kTileM>(blockIdx.x);
  if (tile.m == 0) return;
  for (int rank = 0; rank < shape.rank; rank += kRankStep) shrink<kDType>(shape, p, tile, rank, inner);
  for (int n = threadIdx.x / kWarpSize * kWarpColumns; n < p.n; n += kWarps * kWarpColumns)
    expand<kDType>(shape, p, tile, n, inner);
}

}  // namespace

void lora_update(const LoraShape& shape, const LoraUpdate& update, Stream stream) {
  launch(shape.dtype == DType::kBFloat16 ? lora_update_kernel<DType::kBFloat16>
                                         : lora_update_kernel<DType::kFloat16>,
         {shape.m / kTileM + shape.groups, kThreads}, stream, shape, update);
}

}  // namespace narrowcast
