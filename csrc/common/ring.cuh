// A ring of stages in shared memory, which producers fill and consumers hand back.
#pragma once

#include "common/hopper.cuh"

namespace narrowcast {

constexpr int kSharedBytes = 227 * 1024;  // of a Hopper block

struct RingShape {
  int stages, stage_bytes;
};

struct RingBarriers {
  static constexpr int kMostStages = 16;

  Barrier full[kMostStages], empty[kMostStages];

  // A whole warp calls this.
  __device__ void init(int fillers, int releasers) {
    if (lane_id() >= kMostStages) return;
    full[lane_id()].init(fillers);
    empty[lane_id()].init(releasers);
    fence_barrier_init();
  }
};

// One warp's position in the ring.
class Ring {
 public:
  __device__ Ring(const RingShape& shape, RingBarriers& barriers, uint8_t* first_stage)
      : shape_(shape), barriers_(barriers), first_stage_(first_stage) {}

  __device__ int index() const { return index_; }
  __device__ uint8_t* first_stage() const { return first_stage_; }
  __device__ uint32_t offset() const { return index_ * shape_.stage_bytes; }
  __device__ uint8_t* stage() const { return first_stage_ + offset(); }
  __device__ Barrier& full() const { return barriers_.full[index_]; }
  __device__ Barrier& empty() const { return barriers_.empty[index_]; }
  __device__ Barrier& previous_empty() const {
    return barriers_.empty[(index_ ? index_ : shape_.stages) - 1];
  }

  __device__ void wait_until_empty() const { empty().wait(lap_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(lap_); }

  __device__ void advance() {
    if (++index_ < shape_.stages) return;
    index_ = 0;
    lap_ ^= 1;
  }

 private:
  const RingShape& shape_;
  RingBarriers& barriers_;
  uint8_t* const first_stage_;
  int index_ = 0, lap_ = 0;
};

}  // namespace narrowcast
