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

__device__ inline void load_scales(const Parameters& p, const Ring& ring, const Tile& tile, int step) {
  const Gemm& gemm = p.gemm;
  const float* of_tokens =
      gemm.token_scales + (gemm.scales_per_token > 1 ? int64_t(step) * gemm.rows : 0) + tile.first_token;
  const uint32_t target = shared_address(ring.stage()) + kPromotingScalesAt + lane_id() * sizeof(float);
#pragma unroll
  for (int first = 0; first < kPromotingTokens; first += kWarpSize) {
    if (first + lane_id() < tile.tokens)
      copy_4_bytes(target + first * sizeof(float), of_tokens + first + lane_id());
  }
  if (has_block_scales(gemm) && lane_id() < 2) {
    const int feature = min(tile.first_feature, gemm.features - 2) + lane_id();
    copy_4_bytes(target + offsetof(StageScales, of_blocks), gemm.scales_of(tile.group, feature) + step);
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
      if constexpr (kPromotes) load_scales(p, ring, tile, step);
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
