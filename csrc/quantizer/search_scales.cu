// Finds, for each row, the scale with the least squared error among 32 that span an octave upwards from the
// usual one. Nothing clips under any of them: they only slide the grid of codes past the row's values.
// A warp takes a row and a lane a candidate, so the loads are broadcasts and there is nothing to reduce but
// the winner. Bound by arithmetic, and run once per weight.
#include "quantizer/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

template <typename Format>
__global__ void __launch_bounds__(kThreads) search_kernel(Quantization job, Layout layout) {
  const int64_t row = global_thread() / kWarpSize;
  if (row >= layout.rows) return;

  float largest = 0;
#pragma unroll 1
  for (int64_t column = lane_id() * kChunkValues; column < layout.columns;
       column += kWarpSize * kChunkValues) {
    largest = max_or_nan(largest, Chunk<Format>(job, layout, row, column, layout.columns).largest());
  }
  const float usual = scale_for<Format>(team_max(largest, kWarpSize));
  // Near the top of fp32, a largest value that rounds up would overflow.
  const float stretch = usual < 0x1p100f ? exp2f(float(lane_id()) / kWarpSize) : 1;
  const float scale = usual * stretch, reciprocal = 1 / scale;

  float error = 0;
#pragma unroll 1
  for (int64_t column = 0; column < layout.columns; column += kChunkValues) {
    const Chunk<Format> chunk(job, layout, row, column, layout.columns);
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) {
      const float low = chunk.values[i] * reciprocal, high = chunk.values[i + 1] * reciprocal;
      const float2 rounded = Format::decode_pair(Format::encode_pair(low, high));
      error = fmaf(rounded.x - low, rounded.x - low, fmaf(rounded.y - high, rounded.y - high, error));
    }
  }
  const unsigned bits = __float_as_uint(error * stretch * stretch);  // ordered like the errors
  const unsigned winners = __ballot_sync(kWholeWarp, bits == __reduce_min_sync(kWholeWarp, bits));
  if (lane_id() == __ffs(winners) - 1) job.scales[row] = scale;
}

}  // namespace

void search_row_scales(const std::string& format, const Grouping& grouping, const Quantization& job,
                       Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    launch(search_kernel<Format>, {ceil_div(grouping.rows * kWarpSize, kThreads), kThreads}, stream, job,
           Layout(grouping, Format::kBits));
  });
}

}  // namespace narrowcast
