// What the warps of a block share: the kernel's parameters, and the control of its ring.
#pragma once

#include "common/ring.cuh"
#include "widening_wgmma/schedule.cuh"
#include "widening_wgmma/stage.cuh"
#include "widening_wgmma/widening_wgmma.h"

namespace narrowcast {

constexpr int kMostStages = 6;
constexpr int kProducers = 4;  // warps

struct Parameters {
  TensorMap codes, tokens;
  Gemm gemm;
  GroupSizes sizes;
  TileShape shape;
  WgmmaTiling tiling;
  Split split;  // without groups
  bool paired;  // whether the two parts of every tile are a cluster
  int steps;    // of a whole tile
  RingShape ring;
  int tokens_offset;  // in a stage
};

// The stages follow it.
struct alignas(1024) Control {
  RingBarriers barriers;
  // Producers run at most a ring ahead, so a task stays here until its sums are written.
  Task tasks[kMostStages + 2];

  __device__ Task& task(uint32_t count) { return tasks[count % (kMostStages + 2)]; }
  __device__ Ring ring(const Parameters& p) {
    return {p.ring, barriers, reinterpret_cast<uint8_t*>(this + 1)};
  }
};

}  // namespace narrowcast
