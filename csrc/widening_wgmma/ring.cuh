// What the warps of a block share: the kernel's parameters, and the ring of stages.
#pragma once

#include "widening_wgmma/schedule.cuh"
#include "widening_wgmma/stage.cuh"
#include "widening_wgmma/widening_wgmma.h"

namespace narrowcast {

constexpr int kMostStages = 6;
constexpr int kProducers = 4;  // warps

struct Parameters {
  TensorMap codes, tokens;
  WideningGemm gemm;
  GroupSizes sizes;
  TileShape shape;
  WgmmaTiling tiling;
  Split split;  // without groups
  bool paired;  // whether the two parts of every tile are a cluster
  int steps;    // of a whole tile
  int stages, stage_bytes, tokens_offset;
};

// The stages follow it.
struct alignas(1024) RingControl {
  // Producers run at most a ring ahead, so a task stays here until its sums are written.
  static constexpr int kTasks = kMostStages + 2;

  Barrier full[kMostStages], empty[kMostStages];
  Task tasks[kTasks];
};

// One warp's position in the ring.
class Ring {
 public:
  __device__ Ring(const Parameters& p, RingControl& control) : p_(p), control_(control) {}

  __device__ uint8_t* first_stage() const { return reinterpret_cast<uint8_t*>(&control_ + 1); }
  __device__ uint32_t offset() const { return stage_ * p_.stage_bytes; }
  __device__ uint8_t* stage() const { return first_stage() + offset(); }
  __device__ Barrier& full() const { return control_.full[stage_]; }
  __device__ Barrier& empty() const { return control_.empty[stage_]; }
  __device__ Task& task(uint32_t count) const { return control_.tasks[count % RingControl::kTasks]; }

  __device__ void wait_until_empty() const { empty().wait(lap_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(lap_); }

  __device__ void advance() {
    if (++stage_ < p_.stages) return;
    stage_ = 0;
    lap_ ^= 1;
  }

 private:
  const Parameters& p_;
  RingControl& control_;
  int stage_ = 0, lap_ = 0;
};

}  // namespace narrowcast
