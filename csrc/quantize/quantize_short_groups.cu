// Quantizes groups of up to 512 values in one pass, bound by memory. A team of 1 to 32 neighbouring lanes
// holds a group in registers and finds its amax by shuffles.
#include "quantize/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

template <typename Format>
__global__ void __launch_bounds__(kThreads)
    short_groups_kernel(Quantization args, GroupLayout layout, Divisor threads_per_row, int log_team) {
  const int team = 1 << log_team;
  const auto [row, thread_in_row] = threads_per_row.divide(global_thread());
  Chunk<Format> chunk(args, layout, row, thread_in_row * kChunkValues, layout.columns);
  const float scale = scale_for<Format>(args, team_max(chunk.amax(), team));
  if (chunk.count > 0 && (threadIdx.x & (team - 1)) == 0)
    store_scale<Format>(args, global_thread() >> log_team, scale);
  typename Chunk<Format>::Codes codes;
  chunk.encode(args, layout, scale, Range::kFits, codes);
  chunk.store(args, layout, codes);
}

}  // namespace

bool quantize_short_groups(const std::string& format, const Grouping& grouping, const Quantization& args,
                           Stream stream) {
  if (grouping.group_rows > 1 || grouping.group_columns > kWarpSize * kChunkValues) return false;
  int log_team = 0;
  while (kChunkValues << log_team < grouping.group_columns) ++log_team;
  // Only a row's last team may have idle lanes.
  if (kChunkValues << log_team != grouping.group_columns && grouping.group_columns < grouping.columns)
    return false;

  with_float_format(format, [&]<typename Format>(Format) {
    const GroupLayout layout(grouping, Format::kBits);
    const int64_t threads_per_row = layout.scales_per_row << log_team;
    launch(short_groups_kernel<Format>, {ceil_div(layout.rows * threads_per_row, kThreads), kThreads}, stream,
           args, layout, Divisor(threads_per_row), log_team);
  });
  return true;
}

}  // namespace narrowcast
