// Merges the splits of decode attention, in a fixed order, and undoes int4's rotation. A block takes a query
// head, and a warp 64 of its dims. Bound by latency.
#include "attention/warp_attention.cuh"

namespace narrowcast {
namespace {

__global__ void merge_splits_kernel(const __grid_constant__ Attention args, int head_size, bool rotated) {
  const int pitch = head_size / 2 + 1;
  const float2* partials =
      reinterpret_cast<const float2*>(args.partials) + int64_t(blockIdx.x) * args.splits * pitch;
  const float sink =
      args.sinks ? load_value(args.sinks, args.sinks_dtype, blockIdx.x % args.heads) * kLog2E : -INFINITY;
  float max_score = fmaxf(sink, kNoScore);
  for (int split = lane_id(); split < args.splits; split += kWarpSize)
    max_score = fmaxf(max_score, partials[split * pitch + pitch - 1].x);
  max_score = max_of_lanes(max_score);

  float2 sums{};
  float total = exp2f(sink - max_score);
#pragma unroll 8
  for (int split = 0; split < args.splits; ++split) {
    const float2 values = partials[split * pitch + threadIdx.x];
    const auto [own_max, own_total] = partials[split * pitch + pitch - 1];
    const float share = exp2f(own_max - max_score);
    sums = {fmaf(share, values.x, sums.x), fmaf(share, values.y, sums.y)};
    total = fmaf(share, own_total, total);
  }
  sums = total == 0 ? float2{} : float2{sums.x / total, sums.y / total};
  store_pair(args.output, args.dtype, global_thread(), rotated ? rotate(sums) : sums);
}

}  // namespace

void merge_splits(const Cache& cache, const Attention& args, Stream stream) {
  launch(merge_splits_kernel, {int64_t(cache.batch) * args.heads, cache.head_size / 2}, stream, args,
         cache.head_size, cache.bits == 4);
}

}  // namespace narrowcast
