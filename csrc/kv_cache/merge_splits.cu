// Joins the splits of attention, in a fixed order, and undoes int4's rotation. A warp takes 64 dims of a
// query head. Bound by latency.
#include "kv_cache/warp_attention.cuh"

namespace narrowcast {
namespace {

__global__ void merge_splits_kernel(const __grid_constant__ Attention job, int head_size, bool rotated) {
  const int pitch = head_size / 2 + 1;
  const float2* parts = reinterpret_cast<const float2*>(job.parts) + int64_t(blockIdx.x) * job.splits * pitch;
  const float sink =
      job.sinks ? load_value(job.sinks, job.sinks_dtype, blockIdx.x % job.heads) * kLog2E : -INFINITY;
  float top = fmaxf(sink, kNoScore);
  for (int split = lane_id(); split < job.splits; split += kWarpSize)
    top = fmaxf(top, parts[split * pitch + pitch - 1].x);
  top = max_of_lanes(top);

  float2 sums{};
  float total = exp2f(sink - top);
#pragma unroll 8
  for (int split = 0; split < job.splits; ++split) {
    const float2 values = parts[split * pitch + threadIdx.x];
    const auto [own_top, own_total] = parts[split * pitch + pitch - 1];
    const float share = exp2f(own_top - top);
    sums = {fmaf(share, values.x, sums.x), fmaf(share, values.y, sums.y)};
    total = fmaf(share, own_total, total);
  }
  sums = total == 0 ? float2{} : float2{sums.x / total, sums.y / total};
  store_pair(job.output, job.dtype, global_thread(), rotated ? rotate(sums) : sums);
}

}  // namespace

void merge_splits(const Cache& cache, const Attention& job, Stream stream) {
  launch(merge_splits_kernel, {int64_t(cache.batch) * job.heads, cache.head_size / 2}, stream, job,
         cache.head_size, cache.bits == 4);
}

}  // namespace narrowcast
