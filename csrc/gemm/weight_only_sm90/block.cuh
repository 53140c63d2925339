// What the warps of a block share: the kernel's parameters, and the state of its pipeline.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/weight_only_sm90/schedule.cuh"
#include "gemm/weight_only_sm90/stage.cuh"
#include "gemm/weight_only_sm90/tiling.h"

namespace narrowcast {

constexpr int kMaxStages = 6;
constexpr int kProducers = 4;  // warps

struct Parameters {
  TensorMap codes[kMaxGemms], tokens;
  Gemm gemms[kMaxGemms];  // whose tiles follow each other along N
  GroupSizes sizes;
  TileShape shape;
  WgmmaTiling tiling;
  SplitK split_k;  // without groups
  bool paired;     // whether the two splits of every tile are a cluster
  int steps;       // of a whole tile
  PipelineShape pipeline;
  int tokens_offset;  // in a stage
  Eviction eviction;  // of the codes

  // For what all of them have in common.
  __device__ const Gemm& gemm() const { return gemms[0]; }
};

// The start of shared memory. The stages follow it.
struct alignas(1024) Control {
  PipelineBarriers barriers;
  // Producers run at most a pipeline's length ahead, so a task stays here until its sums are written.
  Task tasks[kMaxStages + 2];

  __device__ Task& task(uint32_t count) { return tasks[count % (kMaxStages + 2)]; }
  __device__ Pipeline pipeline(const Parameters& p) {
    return {p.pipeline, barriers, reinterpret_cast<uint8_t*>(this + 1)};
  }
};

}  // namespace narrowcast
