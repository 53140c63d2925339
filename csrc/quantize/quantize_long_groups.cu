// Quantizes long groups, a block to a group. Each thread keeps its first chunk in registers and reads any
// others twice, the second time from cache, so it is bound by one pass over memory.
#include "quantize/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kMaxThreads = 512;
constexpr int64_t kShortestGroup = 256;   // below this, most of a warp would idle
constexpr int64_t kLongestGroup = 65536;  // above this, the second read would miss the cache

__device__ float block_max(float value) {
  __shared__ float per_warp[kMaxThreads / kWarpSize];
  value = team_max(value, kWarpSize);
  if (lane_id() == 0) per_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return team_max(lane_id() < blockDim.x / kWarpSize ? per_warp[lane_id()] : 0, kWarpSize);
}

template <typename Format>
__global__ void __launch_bounds__(kMaxThreads, 3)
    long_groups_kernel(Quantization args, GroupLayout layout, Divisor groups_per_row) {
  const auto [row, group] = groups_per_row.divide(blockIdx.x);
  const int64_t start = group * layout.group_columns.value + threadIdx.x * kChunkValues;
  const int64_t end = min((group + 1) * layout.group_columns.value, layout.columns);
  const int stride = blockDim.x * kChunkValues;

  // Backwards, so that the chunk left in registers is the first.
  int64_t column = start + (int(layout.group_columns.value) - 1) / stride * stride;
  Chunk<Format> chunk(args, layout, row, column, end);
  float amax = chunk.amax();
#pragma unroll 1
  while (column > start) {
    chunk = {args, layout, row, column -= stride, end};
    amax = max_or_nan(amax, chunk.amax());
  }
  const float scale = scale_for<Format>(args, block_max(amax));
  if (threadIdx.x == 0) store_scale<Format>(args, blockIdx.x, scale);

#pragma unroll 1
  while (true) {
    typename Chunk<Format>::Codes codes;
    encode_nearest<Format>(chunk.values, scale, Range::kFits, codes);
    chunk.store(args, layout, codes);
    if ((column += stride) - lane_id() * kChunkValues >= end) break;  // a warp leaves together
    chunk = {args, layout, row, column, end};
  }
}

template <typename Format>
void launch_groups(const Grouping& grouping, const Quantization& args, Stream stream) {
  const int chunks = ceil_div(grouping.group_columns, kChunkValues);
  const int threads = round_up(ceil_div(chunks, ceil_div(chunks, kMaxThreads)), kWarpSize);
  const GroupLayout layout(grouping, Format::kBits);
  launch(long_groups_kernel<Format>, {layout.scale_count(), threads}, stream, args, layout,
         Divisor(layout.scales_per_row));
}

}  // namespace

bool quantize_long_groups(const std::string& format, const Grouping& grouping, const Quantization& args,
                          Stream stream) {
  if (args.stochastic) return false;  // its hashes would triple the registers of every call
  const int64_t length = grouping.group_columns;
  if (grouping.group_rows > 1 || length < kShortestGroup || length > kLongestGroup) return false;
  if (length % (2 * kRun) != 0 && length < grouping.columns) return false;  // whole blocks in any format

  with_float_format(format, [&]<typename Format>(Format) { launch_groups<Format>(grouping, args, stream); });
  return true;
}

}  // namespace narrowcast
