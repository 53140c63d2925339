// Improves each group's scale: of 32 candidates around it, keeps the one with the least squared error.
// A warp takes a group and a lane a candidate, so the loads are broadcasts and there is nothing to reduce but
// the winner. Bound by arithmetic, and run once per weight.
#include "quantize/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

template <typename Format>
__device__ float2 rounded(float low, float high, float usual) {
  if constexpr (kHasZeroPoint<Format>) {
    const float zero = Format::zero_of(usual);
    const auto nearest = [=](float value) {
      return fminf(fmaxf(rintf(value), -zero), Format::kLargestCode - zero);
    };
    return {nearest(low), nearest(high)};
  } else {
    return Format::decode_pair(Format::encode_pair(clipped<Format>(low), clipped<Format>(high)));
  }
}

template <typename Format>
__global__ void __launch_bounds__(kThreads)
    search_kernel(Quantization args, GroupLayout layout, Divisor groups_per_row, SearchRange range) {
  const int64_t group = global_thread() / kWarpSize;
  const auto [row, group_in_row] = groups_per_row.divide(group);
  if (row >= layout.rows) return;
  const float stored = load_scale<Format>(args, group), usual = step_of<Format>(stored);
  // Near the top of the input's type, a largest value that rounds up would overflow.
  if (!(usual < (args.dtype == DType::kFloat16 ? 0x1p15f / Format::kLargest : 0x1p100f))) return;

  float scale = fmaxf(usual * exp2f(range.first + lane_id() * range.step), 0x1p-126f);
  // The GEMM kernels multiply by such scales in 16 bits.
  if (layout.scales_per_row > 1 || kHasZeroPoint<Format>) scale = __bfloat162float(__float2bfloat16(scale));
  const float stretch = scale / usual, reciprocal = 1 / scale;

  const int64_t start = group_in_row * layout.group_columns.value;
  const int64_t end = min(start + layout.group_columns.value, layout.columns);
  float error = 0;
#pragma unroll 1
  for (int64_t column = start; column < end; column += kChunkValues) {
    const Chunk<Format> chunk(args, layout, row, column, end);
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) {
      const float low = chunk.values[i] * reciprocal, high = chunk.values[i + 1] * reciprocal;
      const float2 near = rounded<Format>(low, high, stored);
      error = fmaf(near.x - low, near.x - low, fmaf(near.y - high, near.y - high, error));
    }
  }
  const unsigned bits = __float_as_uint(error * stretch * stretch);  // ordered like the errors
  const unsigned winners = __ballot_sync(kWholeWarp, bits == __reduce_min_sync(kWholeWarp, bits));
  const unsigned zero = __float_as_uint(stored) ^ __float_as_uint(usual);
  if (lane_id() == __ffs(winners) - 1)
    store_scale<Format>(args, group, __uint_as_float(__float_as_uint(scale) | zero));
}

}  // namespace

void search_scales(const std::string& format, const Grouping& grouping, const Quantization& args,
                   SearchRange range, Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    const GroupLayout layout(grouping, Format::kBits);
    launch(search_kernel<Format>, {ceil_div(layout.scale_count() * kWarpSize, kThreads), kThreads}, stream,
           args, layout, Divisor(layout.scales_per_row), range);
  });
}

}  // namespace narrowcast
