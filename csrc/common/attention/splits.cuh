// Decode attention's grid, and the merging of its splits in a fixed order. Bound by latency.
//
// A block takes one KV head with up to eight of its query heads, and every `splits`-th page, so that
// sequences of any length spread evenly. Each of its warps takes one tile of each page. On Hopper, two, four
// or eight splits are a cluster and merge in shared memory, so that a short cache needs no second launch.
#pragma once

#include <bit>
#include <cstddef>

#include "common/attention/softmax.cuh"
#include "common/attention/splits.h"
#include "common/dtype.cuh"
#include "common/launch_early.cuh"
#include "common/ptx/barrier.cuh"

namespace narrowcast {

constexpr int kAttentionWarps = kPageTokens / kTileTokens, kAttentionThreads = kAttentionWarps * kWarpSize;
constexpr int kHeadLanes = kAttentionThreads / kBlockHeads;  // that merge a head
constexpr int kMaxCluster = kBlockHeads, kMaxSplits = 64;

__device__ inline int blocks_in_cluster() {
  NV_IF_ELSE_TARGET(NV_PROVIDES_SM_90, (return __clusterSizeInBlocks();), (return 1;))
}

// A Basis is that of the cached values. This one is the model's own.
struct Unrotated {
  template <int kCount>
  __device__ static void restore(float (&)[kCount]) {}
};

// A lane's dims of the sum of several Partials.
template <int kDims>
class Merged {
  static constexpr int kCount = kDims / kHeadLanes;

 public:
  // The first `count` of up to kParts, which lie `pitch` bytes apart. All their loads are in flight together.
  template <int kParts>
  __device__ static Merged of(const Partial<kDims>* first, int count, int pitch = sizeof(Partial<kDims>)) {
    Merged merged;
    Vector<float, kCount> sums[kParts];
    float2 totals[kParts];  // the max score and the total
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const auto* part = reinterpret_cast<const char*>(first) + min(i, count - 1) * pitch;
      sums[i] = reinterpret_cast<const Vector<float, kCount>*>(part)[threadIdx.x % kHeadLanes];
      totals[i] = *reinterpret_cast<const float2*>(part + offsetof(Partial<kDims>, max_score));
      merged.max_score_ = fmaxf(merged.max_score_, totals[i].x);
    }
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float share = i < count ? fast_exp2(totals[i].x - merged.max_score_) : 0;
      merged.total_ = fmaf(totals[i].y, share, merged.total_);
#pragma unroll
      for (int j = 0; j < kCount; ++j) merged.sums_[j] = fmaf(sums[i].at[j], share, merged.sums_[j]);
    }
    return merged;
  }

  __device__ void store(Partial<kDims>& target) const {
    store(target, [](float* address, float4 values) { *reinterpret_cast<float4*>(address) = values; });
  }

  // Calls write(address, 16 bytes) for this lane's part of `target`.
  template <typename Write>
  __device__ void store(Partial<kDims>& target, Write write) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      write(&target.sums[first_dim() + i], float4{sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]});
    if (first_dim() == 0) write(&target.max_score, float4{max_score_, total_});
  }

  // Writes the output of `head`, which counts those of all sequences. A whole warp calls this.
  template <typename Basis>
  __device__ void finish(const Splits& splits, int64_t head, bool writes) {
    if (splits.sinks && writes)
      total_ += exp2f(load_value(splits.sinks, splits.sinks_dtype, uint32_t(head) % splits.heads) * kLog2E -
                      max_score_);
    const float inverse = total_ == 0 ? 0 : __fdividef(1, total_);
#pragma unroll
    for (float& sum : sums_) sum *= inverse;
    Basis::restore(sums_);
    const int count = writes ? splits.head_size - first_dim() : 0;
    const int64_t first_pair = (head * splits.head_size + first_dim()) >> 1;
    with_known_dtype(splits.dtype, [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2)
        if (i < count) store_pair(splits.output, dtype, first_pair + i / 2, {sums_[i], sums_[i + 1]});
    });
  }

 private:
  __device__ static int first_dim() { return threadIdx.x % kHeadLanes * kCount; }

  float sums_[kCount] = {}, max_score_ = kNoScore, total_ = 0;
};

// The blocks of a cluster deal the heads out among themselves, and each gets all partials of its own.
template <int kDims>
struct Inbox {
  Partial<kDims> partials[kBlockHeads];
  Barrier filled;

  __device__ static Inbox& of_block() {
    __shared__ Inbox inbox;
    return inbox;
  }

  __device__ void open() {
    if (threadIdx.x == 0) {
      filled.init(1);
      fence_barrier_init();
    }
    __cluster_barrier_arrive_relaxed();
  }

  // The result means something only in the block whose rank is `head` modulo the cluster's size.
  __device__ Merged<kDims> exchange(const Merged<kDims>& own, int head, int rank, int cluster) {
    const int owner = head & (cluster - 1);
    __cluster_barrier_wait();  // until all are open
    if (threadIdx.x == 0) filled.arrive_expecting(sizeof(partials));
    own.store(partials[head - owner + rank],
              [&](float* target, float4 values) { filled.send_to_block(owner, target, values); });
    filled.wait(0);
    return Merged<kDims>::template of<kMaxCluster>(&partials[head - owner], cluster);
  }
};

// What a block attends to. Every thread makes one, first of all.
template <int kDims>
struct Split {
  int sequence, kv_head, team;
  int first_head, heads;  // of the query
  int index, count;

  __device__ Split(const Splits& splits, int kv_heads) {
    const int cluster = blocks_in_cluster();
    NV_IF_TARGET(NV_PROVIDES_SM_90, (if (cluster > 1) Inbox<kDims>::of_block().open();))
    const uint32_t unit = blockIdx.x >> (__ffs(cluster) - 1), group = small_quotient(splits.heads, kv_heads);
    const uint32_t teams = ceil_div(group, kBlockHeads);
    sequence = unit / teams / kv_heads, kv_head = unit / teams % kv_heads, team = unit % teams;
    first_head = kv_head * group + team * kBlockHeads, heads = min(group - team * kBlockHeads, kBlockHeads);
    index = blockIdx.y * cluster + (blockIdx.x & (cluster - 1)), count = gridDim.y * cluster;
  }

  // Where this warp's first tile starts, if no token before `begin` is seen; and how far apart its tiles are.
  __device__ int first_token(uint32_t begin) const {
    return (begin / kPageTokens + index) * kPageTokens + threadIdx.x / kWarpSize * kTileTokens;
  }

  __device__ int stride() const { return count * kPageTokens; }

  // Merges what the warps have written, `pitch` bytes apart.
  template <typename Basis>
  __device__ void merge(const Splits& splits, const Partial<kDims>* heads_of_warps, int pitch) const {
    const int cluster = blocks_in_cluster(), rank = index & (cluster - 1), own = threadIdx.x / kHeadLanes;
    __syncthreads();
    auto merged = Merged<kDims>::template of<kAttentionWarps>(heads_of_warps + own, kAttentionWarps, pitch);
    NV_IF_TARGET(NV_PROVIDES_SM_90,
                 (if (cluster > 1) merged = Inbox<kDims>::of_block().exchange(merged, own, rank, cluster);))
    const int64_t head = int64_t(sequence) * splits.heads + first_head + own;
    const bool writes = own < heads && (own & (cluster - 1)) == rank;
    if (gridDim.y == 1) return merged.template finish<Basis>(splits, head, writes);
    if (writes) merged.store(reinterpret_cast<Partial<kDims>*>(splits.partials)[head * count + index]);
  }
};

// For splits that are no cluster. A block takes a head, and each of its teams every eighth split.
template <int kDims, typename Basis>
__global__ void __launch_bounds__(kAttentionThreads)
    merge_splits_kernel(const __grid_constant__ Splits splits) {
  constexpr int kTeams = kBlockHeads;
  __shared__ Partial<kDims> of_teams[kTeams];
  launch_dependent_grid();
  const int team = threadIdx.x / kHeadLanes;
  const auto* first =
      reinterpret_cast<const Partial<kDims>*>(splits.partials) + int64_t(blockIdx.x) * splits.count + team;
  wait_for_previous_grid();
  if (team < splits.count) {
    const int count = ceil_div(splits.count - team, kTeams);
    Merged<kDims>::template of<kMaxSplits / kTeams>(first, count, sizeof(of_teams)).store(of_teams[team]);
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  auto merged = Merged<kDims>::template of<kTeams>(of_teams, min(splits.count, kTeams));
  merged.template finish<Basis>(splits, blockIdx.x, team == 0);
}

template <int kDims, typename Basis, typename... Parameters, typename... Arguments>
void launch_splits(void (*kernel)(Parameters...), const Splits& splits, int kv_heads, int shared_bytes,
                   Stream stream, const Arguments&... arguments) {
  const bool is_cluster = splits.count <= kMaxCluster && std::has_single_bit(unsigned(splits.count)) &&
                          attributes_of(kernel).ptxVersion >= 90;
  const int cluster = is_cluster ? splits.count : 1, rows = splits.count / cluster;
  const int64_t teams = int64_t(splits.batch) * kv_heads * ceil_div(splits.heads / kv_heads, kBlockHeads);
  launch_early(kernel, {teams * cluster, kAttentionThreads, shared_bytes, cluster, rows}, stream,
               arguments...);
  if (rows == 1) return;
  launch_early(merge_splits_kernel<kDims, Basis>, {int64_t(splits.batch) * splits.heads, kAttentionThreads},
               stream, splits);
}

}  // namespace narrowcast
