// One warp walks the schedule and fills the ring.
#pragma once

#include "fp8_gemm/schedule.cuh"

namespace narrowcast {

template <bool kGated>
__device__ void load_boxes(const Parameters& p, const Ring& ring, const Tile& tile, int depth) {
  const int boxes = ceil_div(tile.tokens, kLoadTokens);
  ring.full().arrive_expecting(p.tokens_offset + boxes * kLoadTokens * kStep);
  kGated ? p.weights.load_folded(ring.stage(), {depth, tile.first_feature / (2 * kGateRun), tile.group},
                                 ring.full())
         : p.weights.load(ring.stage(), {depth, tile.first_feature, tile.group}, ring.full());
  for (int box = p.rank(); box < boxes; box += p.tiling.cluster_size) {
    uint8_t* target = ring.stage() + p.tokens_offset + box * kLoadTokens * kStep;
    const int3 at{depth, tile.first_token + box * kLoadTokens, 0};
    p.paired() ? p.tokens.load_into_pair(target, at, ring.full()) : p.tokens.load(target, at, ring.full());
  }
}

// Of every 16 tokens, the four that a lane of a quad has are put together.
__device__ inline void load_token_scales(const Parameters& p, const Ring& ring, const Tile& tile, int step) {
  const int lane = lane_id(), place = (lane & 17) | (lane & 6) << 1 | (lane & 8) >> 2;
  const int64_t first = p.gemm.scales_per_token > 1 ? int64_t(step) * p.gemm.rows : 0;
  const float* source = p.gemm.token_scales + first + tile.first_token + lane;
  const uint32_t target = shared_address(ring.stage()) + p.scales_offset + place * sizeof(float);
#pragma unroll
  for (int token = 0; token < kMostTokens<true>; token += kWarpSize) {
    if (token + lane_id() < tile.tokens) copy_4_bytes(target + token * sizeof(float), source + token);
  }
  ring.full().expect_copies();
  __syncwarp();
}

template <bool kPromotes, bool kGated>
__device__ void produce(const Parameters& p, Shared& shared, Schedule& schedule) {
  Ring ring = shared.ring(p);
  for (Tile tile; (tile = schedule.next()).tokens > 0;) {
    for (int step = 0; step < p.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      if constexpr (kPromotes) load_token_scales(p, ring, tile, step);
      if (elect_one()) {
        if (step == 0) shared.tiles[ring.index()] = tile;
        load_boxes<kGated>(p, ring, tile, step * kStep);
      }
    }
  }
  ring.wait_until_empty();
  if (elect_one()) {
    shared.tiles[ring.index()] = {};
    ring.full().arrive();
  }
}

}  // namespace narrowcast
