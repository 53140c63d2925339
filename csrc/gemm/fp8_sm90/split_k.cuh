// The split-K reductions. Threads with the same number hold partial sums of the same outputs. The boxes of 64
// tokens are dealt out among the splits: each sends the others theirs, and finishes its own. The order of the
// additions is fixed, so a result is the same from run to run.
#pragma once

#include "gemm/fp8_sm90/block.cuh"
#include "gemm/split_signal.cuh"

namespace narrowcast {

using BoxSums = wgmma::Sums<kStoreBoxM>;

constexpr int kFragments = kStoreBoxM / 8;  // of four sums, in a box

// The box from token `first` on, times the scales of a lane's two rows, which can differ among the splits.
// It is a copy, since ptxas would serialize the wgmmas if a reduction wrote their registers.
__device__ __forceinline__ void take_box(const float* sums, int first, const float (&scales)[2],
                                         BoxSums& box) {
#pragma unroll
  for (int i = 0; i < kStoreBoxM / 2; ++i) box[i] = sums[first / 2 + i] * scales[i / 2 % 2];
}

// Calls send(first, i, fragment) for each fragment of the boxes that `reduction` does not own.
template <typename Reduction, typename Send>
__device__ __forceinline__ void send_boxes(const Reduction& reduction, int tokens, const float* sums,
                                           const float (&scales)[2], Send send) {
#pragma unroll
  for (int first = 0; first < wgmma::kMaxColumns; first += kStoreBoxM) {
    if (first >= tokens || reduction.owns(first)) continue;
    BoxSums box;
    take_box(sums, first, scales, box);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      send(first, i, float4{box[4 * i], box[4 * i + 1], box[4 * i + 2], box[4 * i + 3]});
  }
}

__device__ inline void add_to_box(BoxSums& box, int i, float4 more) {
  box[4 * i] += more.x, box[4 * i + 1] += more.y, box[4 * i + 2] += more.z, box[4 * i + 3] += more.w;
}

// Between the consumers of a block that has one tile, through the stages, which are then no longer in use.
class ConsumerReduction {
 public:
  __device__ ConsumerReduction(uint8_t* stages, int consumer)
      : fragments_(reinterpret_cast<float4*>(stages) + threadIdx.x % kWarpgroupSize), consumer_(consumer) {}

  __device__ bool owns(int first) const { return first / kStoreBoxM % 2 == consumer_; }

  __device__ __forceinline__ void exchange(int tokens, const float* sums, const float (&scales)[2]) const {
    sync_consumers();
    send_boxes(*this, tokens, sums, scales,
               [&](int first, int i, float4 sent) { fragment(first, i) = sent; });
    sync_consumers();
  }

  __device__ __forceinline__ void add_others(int first, BoxSums& box) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) add_to_box(box, i, fragment(first, i));
  }

 private:
  // Barriers 1 and 2 are those of sync_warpgroup.
  __device__ static void sync_consumers() {
    asm volatile("bar.sync 3, %0;" ::"n"(2 * kWarpgroupSize) : "memory");
  }

  __device__ float4& fragment(int first, int i) const { return fragments_[(first / 8 + i) * kWarpgroupSize]; }

  float4* const fragments_;
  const int consumer_;
};

// Among the blocks of the Tail, through global memory. Outside it, a block owns every box and has nothing to
// add.
class TailReduction {
 public:
  __device__ TailReduction(const Parameters& p, bool in_tail)
      : split_(in_tail ? p.split() : 0),
        splits_(in_tail ? p.tail.splits : 1),
        own_boxes_(in_tail ? (1 | 1 << splits_) << split_ : ~0),
        stride_(p.tiling.cluster_size * kWarps),
        own_(static_cast<Workspace*>(p.tail.workspace) + blockIdx.x * kWarps + threadIdx.x / kWarpSize) {}

  __device__ bool owns(int first) const { return own_boxes_ >> first / kStoreBoxM & 1; }

  // Sends the other splits their boxes, and waits for this one's.
  __device__ __forceinline__ void exchange(int tokens, const float* sums, const float (&scales)[2]) const {
    if (splits_ == 1) return;
    send_boxes(*this, tokens, sums, scales,
               [&](int first, int i, float4 sent) { __stcg(own_->fragment(first, i), sent); });
    __syncwarp();
    if (lane_id() < splits_) send_signal(&of_split(lane_id())->signals[split_]);
    wait_for_signals(&own_->signals[min(lane_id(), splits_ - 1)]);
  }

  __device__ __forceinline__ void add_others(int first, BoxSums& box) const {
#pragma unroll 1
    for (int other = 0; other < splits_ - 1; ++other) {
      Workspace* const source = of_split(other + (other >= split_));
#pragma unroll
      for (int i = 0; i < kFragments; ++i) add_to_box(box, i, __ldcg(source->fragment(first, i)));
    }
  }

 private:
  static constexpr int kWarps = 8;  // of a block's consumers

  // A warp's.
  struct Workspace {
    uint64_t signals[32];  // by sender; no more than kMaxKSplits are used
    float4 fragments[wgmma::kMaxColumns / 8][kWarpSize];

    __device__ float4* fragment(int first, int i) { return &fragments[first / 8 + i][lane_id()]; }
  };
  static_assert(kWarps * sizeof(Workspace) == kWorkspaceBytesOfBlock, "the host allocates that much");
  static_assert(kMaxKSplits * kStoreBoxM == wgmma::kMaxColumns, "own_boxes_ deals out four boxes");

  __device__ Workspace* of_split(int split) const { return own_ + (split - split_) * stride_; }

  const int split_, splits_;
  const int own_boxes_;  // a bit for each
  const int stride_;
  Workspace* const own_;
};

}  // namespace narrowcast
