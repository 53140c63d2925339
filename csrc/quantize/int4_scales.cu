// Finds int4's scale and zero point from each group's least and greatest value. A team of up to 32 lanes
// walks a group a chunk at a time. Bound by reading the values.
#include "quantize/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

// For values from -below to above.
__device__ float stored_scale(float below, float above, DType dtype) {
  if (!isfinite(below) || !isfinite(above)) return __uint_as_float(0x7fc00000);
  // The end codes lie up to 9% outside the range, and must not overflow the input's type.
  const float limit = dtype == DType::kFloat16 ? 0x1.cp15f : 0x1.cp127f, steps = Int4::kLargestCode;
  below = fminf(below, limit);
  const float least = fmaxf(fminf(above, limit) / steps + below / steps, 0x1p-126f);
  const uint32_t bits = __float_as_uint(up_to_bf16(least));
  return __uint_as_float(bits | uint32_t(fminf(rintf(below / __uint_as_float(bits)), steps)));
}

__global__ void __launch_bounds__(kThreads)
    int4_scales_kernel(Quantization args, GroupLayout layout, int team) {
  const int64_t group = global_thread() / team, scale_row = group / layout.scales_per_row;
  const int64_t matrix_start = scale_row / layout.scale_rows_per_matrix * layout.matrix_rows.value;
  const int64_t first_row = matrix_start + scale_row % layout.scale_rows_per_matrix * layout.group_rows.value;
  const int64_t end_row = min(first_row + layout.group_rows.value, matrix_start + layout.matrix_rows.value);
  const int64_t start = group % layout.scales_per_row * layout.group_columns.value;
  const int64_t end = min(start + layout.group_columns.value, layout.columns);

  float below = 0, above = 0;
#pragma unroll 1
  for (int64_t row = first_row; row < min(end_row, layout.rows); ++row) {
#pragma unroll 1
    for (int64_t column = start + threadIdx.x % team * kChunkValues; column < end;
         column += team * kChunkValues) {
      const Chunk<Int4> chunk(args, layout, row, column, end);
#pragma unroll
      for (int i = 0; i < kChunkValues; ++i) {
        below = max_or_nan(below, -chunk.values[i]);
        above = max_or_nan(above, chunk.values[i]);
      }
    }
  }
  const float scale = stored_scale(team_max(below, team), team_max(above, team), args.dtype);
  if (first_row < layout.rows && threadIdx.x % team == 0) store_scale<Int4>(args, group, scale);
}

}  // namespace

void find_int4_scales(const Grouping& grouping, const Quantization& args, Stream stream) {
  const GroupLayout layout(grouping, Int4::kBits);
  int team = 1;
  while (team < kWarpSize && team * kChunkValues < grouping.group_columns) team *= 2;
  launch(int4_scales_kernel, {ceil_div(layout.scale_count() * team, kThreads), kThreads}, stream, args,
         layout, team);
}

}  // namespace narrowcast
