// A pipeline of stages in shared memory, which producer warps fill and consumer warps release.
#pragma once

#include "common/launch.cuh"
#include "common/ptx/barrier.cuh"
#include "common/ptx/warpgroup.cuh"

namespace narrowcast {

constexpr int kSharedBytes = 227 * 1024;  // of a Hopper block

struct PipelineShape {
  int stages, stage_bytes;
};

struct PipelineBarriers {
  static constexpr int kMaxStages = 16;

  Barrier full[kMaxStages], empty[kMaxStages];

  // A whole warp calls this, and one lane does it all. With a barrier each, the lanes would take turns and
  // fence each time, for a microsecond in all.
  __device__ void init(int producers, int consumers) {
    if (!elect_one()) return;
#pragma unroll
    for (int i = 0; i < kMaxStages; ++i) full[i].init(producers), empty[i].init(consumers);
    fence_barrier_init();
  }
};

// One warp's position in the pipeline.
class Pipeline {
 public:
  __device__ Pipeline(const PipelineShape& shape, PipelineBarriers& barriers, uint8_t* first_stage)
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

  __device__ void wait_until_empty() const { empty().wait(phase_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(phase_); }

  __device__ void advance() {
    if (++index_ < shape_.stages) return;
    index_ = 0;
    phase_ ^= 1;
  }

 private:
  const PipelineShape& shape_;
  PipelineBarriers& barriers_;
  uint8_t* const first_stage_;
  int index_ = 0, phase_ = 0;
};

}  // namespace narrowcast
