// The ring of shared-memory stages between the producer and the consumers. A stage is 128 bytes of depth:
// the weights' rows, then the tokens'. Narrower tiles make smaller stages, and so a deeper ring.
#pragma once

#include "fp8_gemm/schedule.cuh"

namespace narrowcast {

constexpr int kWeightBytes = kTileFeatures * kTileDepth;
constexpr int kRingBytes = 4 * (kWeightBytes + wgmma::kMaxColumns * kTileDepth);
constexpr int kMaxStages = 8;

struct RingControl {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  Tile tiles[kMaxStages];  // a tile travels with its first stage, so consumers need no schedule

  __device__ void init(int cluster_size) {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      full[stage].init(1);
      // A block writes into its partner's stages too, so the consumer warps of both must have left.
      empty[stage].init(kConsumers * kWarpgroupSize / kWarpSize * cluster_size);
    }
    fence_barrier_init();
  }
};

// One warp's position in the ring.
class Pipeline {
 public:
  __device__ Pipeline(uint8_t* ring, RingControl& control, const Tiling& tiling)
      : ring_(ring),
        control_(control),
        cluster_size_(tiling.cluster_size),
        stage_bytes_(kWeightBytes + tiling.tokens * kTileDepth),
        stages_(min(kRingBytes / stage_bytes_, kMaxStages)) {}

  __device__ uint8_t* weights() const { return ring_ + stage_ * stage_bytes_; }
  __device__ uint8_t* tokens() const { return weights() + kWeightBytes; }
  __device__ Tile& tile() const { return control_.tiles[stage_]; }
  __device__ Barrier& full() const { return control_.full[stage_]; }

  // Read by the lane that will release the stage in this block, which is all that the producer waits for.
  __device__ Tile read_tile() const {
    const int reader = blockIdx.x & (cluster_size_ - 1);
    const Tile read = lane_id() == reader ? tile() : Tile{};
    const auto share = [=](int value) { return __shfl_sync(kWholeWarp, value, reader); };
    return {share(read.group), share(read.first_feature), share(read.first_token), share(read.tokens)};
  }

  __device__ void wait_until_empty() const { control_.empty[stage_].wait(lap_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(lap_); }

  __device__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    lap_ ^= 1;
  }

  __device__ void release_previous() const {
    Barrier& empty = control_.empty[(stage_ == 0 ? stages_ : stage_) - 1];
    if (cluster_size_ == 1) {
      if (lane_id() == 0) empty.arrive();
    } else if (lane_id() < cluster_size_) {
      empty.arrive_in_block(lane_id());
    }
  }

 private:
  uint8_t* const ring_;
  RingControl& control_;
  const int cluster_size_, stage_bytes_, stages_;
  int stage_ = 0, lap_ = 0;
};

}  // namespace narrowcast
