// The producers: four warps follow the schedule and fill the pipeline, since one warp takes longer to issue a
// stage's loads than the tensor cores take to use it. The first loads the weights, the last any scales, and
// the others share the tokens.
#pragma once

#include "common/ptx/grid.cuh"
#include "gemm/fp8_sm90/schedule.cuh"
#include "gemm/scale_chunk.cuh"

namespace narrowcast {

constexpr int kProducers = 4;  // warps

// Where each step of a tile is, in the two tensor maps.
template <bool kRagged>
class Boxes {
 public:
  __device__ Boxes(const Parameters& p, const Tile& tile)
      : tile_(tile),
        first_chunk_(kRagged ? __ldg(p.ragged.first_chunks + tile.group) : 0),
        first_m_(tile.first_m - (kRagged ? tile.group * p.ragged.group_m : 0)) {}

  __device__ int3 weights(int step, int bits) const {
    return at(step, kStep * bits / 8, tile_.first_n, tile_.group);
  }
  __device__ int3 tokens(int step) const { return at(step, kStep, first_m_, 0); }

 private:
  __device__ int3 at(int step, int step_bytes, int row, int matrix) const {
    return kRagged ? int3{0, row, first_chunk_ + step} : int3{step * step_bytes, row, matrix};
  }

  const Tile& tile_;
  const int first_chunk_, first_m_;
};

__device__ inline void load_weights(const Parameters& p, const Pipeline& pipeline, int3 at) {
  p.gemm.gated() ? p.weights.load_5d(pipeline.stage(), {at.x, at.y / (2 * kGateRun), at.z}, pipeline.full())
                 : p.weights.load(pipeline.stage(), at, pipeline.full());
}

__device__ inline void load_tokens(const Parameters& p, const Pipeline& pipeline, const Tile& tile,
                                   int3 first, int loader, int loaders) {
  const int stride = p.tiling.cluster_size * kLoadBoxM;
#pragma unroll 1
  for (int token = loader * stride + p.rank() * kLoadBoxM; token < tile.m; token += loaders * stride) {
    uint8_t* target = pipeline.stage() + p.tokens_offset + token * kStep;
    const int3 at{first.x, first.y + token, first.z};
    p.paired() ? p.tokens.load_multicast(target, at, pipeline.full())
               : p.tokens.load(target, at, pipeline.full());
  }
}

__device__ inline void load_scales(const Parameters& p, const Pipeline& pipeline, const Tile& tile, int step,
                                   bool is_first) {
  if (!is_first && !starts_scale_chunk(step * kStep, p.gemm.scale_layout)) return;
#pragma unroll 1
  for (int n = 0; n < p.tile_n; n += wgmma::kRows) {
    const uint32_t chunk = shared_address(pipeline.stage()) + p.scales_offset + n * kScaleChunkBytes;
    load_scale_chunk<true>(p.gemm, tile.group, tile.first_n + n, step * kStep, chunk);
    if (p.gemm.scale_layout.zeros_at)
      load_zeros_chunk(p.gemm, tile.group, tile.first_n + n, step * kStep,
                       chunk + p.tile_n * kScaleChunkBytes);
  }
  pipeline.full().expect_copies();
  __syncwarp();
}

template <typename Consumer, typename Weights>
__device__ void produce(const Parameters& p, Shared<Consumer::kWarpgroups>& shared, Schedule& schedule,
                        const Weights& weights, int producer) {
  constexpr bool kRagged = Consumer::kRagged, kLoadsScales = Consumer::kStagesScales;
  Pipeline pipeline = shared.pipeline(p);
  bool in_tail = Consumer::kSplit == KSplit::kBlocks && p.starts_in_tail();
  for (;; in_tail = false) {
    const Tile tile = schedule.next<Consumer::kStepM>(in_tail);
    if (p.gemm.starts_early) wait_for_previous_grid();
    if (tile.m == 0) break;
    const Boxes<kRagged> boxes(p, tile);
    const Steps steps = p.steps_of<kRagged>(tile, in_tail);
    const auto for_each_step = [&](auto load) {
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, pipeline.advance()) {
        pipeline.wait_until_empty();
        load(step);
      }
    };
    if (producer == 0) {
      weights.wait_for(tile, p.tile_n);
      const int bytes = p.scales_offset + round_up(tile.m, kLoadBoxM) * kStep;
      for_each_step([&](int step) {
        if (!elect_one()) return;
        load_weights(p, pipeline, boxes.weights(step, Consumer::kWeightBits));
        if (step == steps.first) shared.tiles[pipeline.index()] = tile;
        pipeline.full().arrive_expecting(bytes);
      });
    } else if (kLoadsScales && producer == kProducers - 1) {
      for_each_step([&](int step) {
        load_scales(p, pipeline, tile, step, step == steps.first);
        if (elect_one()) pipeline.full().arrive();
      });
    } else {
      for_each_step([&](int step) {
        if (!elect_one()) return;
        load_tokens(p, pipeline, tile, boxes.tokens(step), producer - 1, kProducers - 1 - kLoadsScales);
        pipeline.full().arrive();
      });
    }
  }
  pipeline.wait_until_empty();
  if (elect_one()) {
    if (producer == 0) shared.tiles[pipeline.index()] = {};
    pipeline.full().arrive();
  }
  zero_rows_from<uint4>(schedule.rows_in_groups(), p.gemm, p.zeroed_width, threadIdx.x % kWarpgroupSize,
                        kWarpgroupSize);
}

}  // namespace narrowcast
