// Lists the experts to fetch, and decides which stay in a layer's cache. One block, with a thread to an
// expert: each counts the experts that were used more recently, and is kept or admitted if they do not fill
// the cache. Bound by its launch.
#include "common/launch.cuh"
#include "expert_cache/expert_cache.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    plan_kernel(Integers ids, int64_t count, CacheState cache, Fetch* fetches) {
  __shared__ int64_t priority[kMaxExperts];
  __shared__ int freed_slots[kMaxExperts], freed, taken, listed, hits;
  __shared__ bool kept[kMaxExperts];
  const auto for_each = [](int64_t end, auto visit) {
    for (int64_t i = threadIdx.x; i < end; i += kThreads) visit(i);
    __syncthreads();
  };
  const int64_t now = cache.counts[0] + 1;
  if (threadIdx.x == 0) freed = taken = listed = hits = 0;

  for_each(count, [&](int64_t i) {
    if (uint64_t(ids[i]) < cache.experts) cache.last_used[ids[i]] = now;
    if (i < cache.experts) fetches[i].expert = -1;
  });
  // Among equals a cached expert wins, so none that is about to be read is overwritten.
  for_each(cache.experts, [&](int e) {
    priority[e] = (2 * cache.last_used[e] + (cache.slot_of[e] >= 0)) * kMaxExperts + e;
  });
  for_each(cache.experts, [&](int e) {
    int before = 0;
    for (int other = 0; other < cache.experts; ++other) before += priority[other] > priority[e];
    kept[e] = before < cache.slots;
    if (kept[e] || cache.slot_of[e] < 0) return;
    freed_slots[atomicAdd(&freed, 1)] = cache.slot_of[e];
    cache.slot_of[e] = -1;
  });
  for_each(cache.experts, [&](int e) {
    if (cache.last_used[e] != now) return;
    const bool is_hit = cache.slot_of[e] >= 0;
    if (is_hit) atomicAdd(&hits, 1);
    if (kept[e] && !is_hit) cache.slot_of[e] = freed_slots[atomicAdd(&taken, 1)];
    fetches[atomicAdd(&listed, 1)] = {e, int32_t(cache.slot_of[e]), is_hit};
  });
  if (threadIdx.x == 0) cache.counts[0] = now, cache.counts[1] += hits, cache.counts[2] += listed - hits;
}

}  // namespace

void plan_fetches(Integers ids, int64_t count, const CacheState& cache, Fetch* fetches, Stream stream) {
  launch(plan_kernel, {1, kThreads}, stream, ids, count, cache, fetches);
}

}  // namespace narrowcast
