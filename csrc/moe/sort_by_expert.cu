// Sorts the slots by expert: a stable counting sort in one launch and without atomics. Block e reads all the
// ids twice, from L2: first to count those below e, which is where its rows start, then to place its own.
// Each warp takes a stretch of the ids. One more block collects the ids that belong to no expert here. Bound
// by the latency of those reads.
#include <algorithm>

#include "common/launch_early.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kBatch = 8;  // loads in flight per lane

__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    sort_kernel(Integers ids, int slots, int top_k, int experts, Routes routes, ErrorFlags errors) {
  __shared__ int below_in_warp[kMaxWarps], own_in_warp[kMaxWarps];
  launch_dependent_grid();
  wait_for_previous_grid();
  const int expert = blockIdx.x, warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int stretch = round_up(ceil_div(slots, warps), kWarpSize);
  const int begin = warp * stretch, end = min(begin + stretch, slots);

  // The whole warp calls visit(slot, bucket) in step. Past the end, the bucket is above every block's.
  const auto for_each_slot = [&](auto visit) {
    for (int first = begin; first < end; first += kBatch * kWarpSize) {
      int64_t batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = ids[min(first + i * kWarpSize + lane_id(), end - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slot = first + i * kWarpSize + lane_id();
        if (batch[i] < 0 && expert == experts) errors[kNegativeExpertId] = 1;
        visit(slot, slot < end ? int(min(uint64_t(batch[i]), uint64_t(experts))) : experts + 1);
      }
    }
  };

  int below = 0, own = 0;
  for_each_slot([&](int, int bucket) {
    below += bucket < expert;
    own += bucket == expert;
  });
  below = __reduce_add_sync(kWholeWarp, below);
  own = __reduce_add_sync(kWholeWarp, own);
  if (lane_id() == 0) {
    below_in_warp[warp] = below;
    own_in_warp[warp] = own;
  }
  __syncthreads();

  const auto sum_of_first = [](int count, const int* per_warp) {
    return __reduce_add_sync(kWholeWarp, lane_id() < count ? per_warp[lane_id()] : 0);
  };
  const int size = sum_of_first(warps, own_in_warp);
  if (threadIdx.x == 0 && expert < experts) routes.group_sizes[expert] = size;
  if (own == 0) return;

  int next_row = sum_of_first(warps, below_in_warp) + sum_of_first(warp, own_in_warp);
  for_each_slot([&](int slot, int bucket) {
    const unsigned owners = __ballot_sync(kWholeWarp, bucket == expert);
    if (bucket == expert) {
      const int row = next_row + __popc(owners & ((1u << lane_id()) - 1));
      routes.token_of_row[row] = slot / top_k;
      routes.row_of_slot[slot] = expert < experts ? row : -1;
    }
    next_row += __popc(owners);
  });
}

}  // namespace

void sort_by_expert(Integers ids, int slots, int top_k, int experts, const Routes& routes, ErrorFlags errors,
                    Stream stream) {
  const int warps = std::clamp(ceil_div(slots, kBatch * kWarpSize), 1, kMaxWarps);
  launch_early(sort_kernel, {experts + 1, warps * kWarpSize}, stream, ids, slots, top_k, experts, routes,
               errors);
}

}  // namespace narrowcast
