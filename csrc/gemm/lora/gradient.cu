// The gradient of one of LoRA's factors.
//
// A block takes 8 ranks by 64 columns of one group. Its warps share the group's rows, 16 at a time, and add
// up their sums in a fixed order. It is bound by reading the wide matrix.
#include "common/group_sizes.cuh"
#include "gemm/lora/fragments.cuh"
#include "gemm/lora/lora.h"

namespace narrowcast {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kStepRows = 16;

// The first and the end row of a group. A whole warp calls this.
__device__ int2 rows_of(const LoraShape& shape, int group) {
  const GroupSizes sizes{shape.group_sizes, shape.groups, shape.m, shape.errors};
  GroupWindow window(sizes);
  for (int first = 0; first <= group; first += kWarpSize) window.advance();
  return {__shfl_sync(kWholeWarp, window.first_row, group), __shfl_sync(kWholeWarp, window.end_row, group)};
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) lora_gradient_kernel(LoraShape shape, LoraGradient p) {
  __shared__ float2 partial[kWarps][kRankStep][kWarpColumns / 2];
  const int column_tiles = ceil_div(p.width, kWarpColumns), group = blockIdx.x / column_tiles;
  const int first_column = blockIdx.x % column_tiles * kWarpColumns, first_rank = blockIdx.y * kRankStep;
  const int warp = threadIdx.x / kWarpSize, g = lane_id() / 4, q = lane_id() % 4;
  const auto [first_row, end_row] = rows_of(shape, group);

  // The columns are the MMA's M: MMA i takes columns 2 i and 2 i + 1 of each 8.
  float sums[4][4] = {};
#pragma unroll 2
  for (int first = first_row + warp * kStepRows; first < end_row; first += kWarps * kStepRows) {
    Eight wide[4];
    uint32_t inner[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int64_t row = first + r / 2 * 8 + 2 * q + r % 2;
      wide[r] = load_eight(p.wide, row, end_row, first_column + 8 * g, p.width);
      inner[r] = row < end_row ? p.inner[row * round_up(shape.rank, kRankStep) + first_rank + g] : 0;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      mma<kDType>(sums[i],
                  {column_pair(wide[0], wide[1], 2 * i), column_pair(wide[0], wide[1], 2 * i + 1),
                   column_pair(wide[2], wide[3], 2 * i), column_pair(wide[2], wide[3], 2 * i + 1)},
                  inner[0] | inner[1] << 16, inner[2] | inner[3] << 16);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    partial[warp][2 * q + i % 2][4 * g + i / 2] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
  __syncthreads();

  const int column = first_column + 2 * lane_id();
  for (int rank = warp; rank < min(kRankStep, shape.rank - first_rank) && column < p.width; rank += kWarps) {
    float2 total = {};
    for (const auto& of_warp : partial)
      total.x += of_warp[rank][lane_id()].x, total.y += of_warp[rank][lane_id()].y;
    const int64_t at =
        group * p.group_stride + (first_rank + rank) * p.rank_stride + column * p.column_stride;
    store_value(p.gradient, p.dtype, at, total.x);
    store_value(p.gradient, p.dtype, at + p.column_stride, total.y);
  }
}

}  // namespace

void lora_gradient(const LoraShape& shape, const LoraGradient& gradient, Stream stream) {
  launch(shape.dtype == DType::kBFloat16 ? lora_gradient_kernel<DType::kBFloat16>
                                         : lora_gradient_kernel<DType::kFloat16>,
         {.blocks = int64_t(shape.groups) * ceil_div(gradient.width, kWarpColumns),
          .threads = kThreads,
          .rows = ceil_div(shape.rank, kRankStep)},
         stream, shape, gradient);
}

}  // namespace narrowcast
