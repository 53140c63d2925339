// Four warps walk the schedule and fill the ring, since one takes longer to ask for a stage than the tensor
// cores take to use it. The first loads the weights, the last any scales, and the others share the tokens.
#pragma once

#include "fp8_gemm/schedule.cuh"

namespace narrowcast {

constexpr int kProducers = 4;  // warps

// Where each step of a tile is, in the two tensor maps.
template <bool kRagged>
class Boxes {
 public:
  __device__ Boxes(const Parameters& p, const Tile& tile)
      : tile_(tile),
        first_chunk_(kRagged ? __ldg(p.ragged.first_chunks + tile.group) : 0),
        first_token_(tile.first_token - (kRagged ? tile.group * p.ragged.group_rows : 0)) {}

  __device__ int3 of_weights(int step) const { return at(step, tile_.first_feature, tile_.group); }
  __device__ int3 of_tokens(int step) const { return at(step, first_token_, 0); }

 private:
  __device__ int3 at(int step, int row, int matrix) const {
    return kRagged ? int3{0, row, first_chunk_ + step} : int3{step * kStep, row, matrix};
  }

  const Tile& tile_;
  const int first_chunk_, first_token_;
};

template <bool kGated>
__device__ void load_weights(const Parameters& p, const Ring& ring, int3 at) {
  kGated ? p.weights.load_folded(ring.stage(), {at.x, at.y / (2 * kGateRun), at.z}, ring.full())
         : p.weights.load(ring.stage(), at, ring.full());
}

__device__ inline void load_tokens(const Parameters& p, const Ring& ring, const Tile& tile, int3 first,
                                   int loader, int loaders) {
  const int stride = p.tiling.cluster_size * kLoadTokens;
#pragma unroll 1
  for (int token = loader * stride + p.rank() * kLoadTokens; token < tile.tokens; token += loaders * stride) {
    uint8_t* target = ring.stage() + p.tokens_offset + token * kStep;
    const int3 at{first.x, first.y + token, first.z};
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

template <bool kPromotes, bool kGated, bool kRagged>
__device__ void produce(const Parameters& p, Shared& shared, Schedule& schedule, int producer) {
  Ring ring = shared.ring(p);
  for (Tile tile; (tile = schedule.next()).tokens > 0;) {
    const Boxes<kRagged> boxes(p, tile);
    const int steps = p.steps_of<kRagged>(tile);
    const auto for_each_step = [&](auto load) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        ring.wait_until_empty();
        load(step);
      }
    };
    if (producer == 0) {
      const int bytes = p.tokens_offset + round_up(tile.tokens, kLoadTokens) * kStep;
      for_each_step([&](int step) {
        if (!elect_one()) return;
        load_weights<kGated>(p, ring, boxes.of_weights(step));
        if (step == 0) shared.tiles[ring.index()] = tile;
        ring.full().arrive_expecting(bytes);
      });
    } else if (kPromotes && producer == kProducers - 1) {
      for_each_step([&](int step) {
        load_scales(p, ring, tile, step);
        if (elect_one()) ring.full().arrive();
      });
    } else {
      for_each_step([&](int step) {
        if (!elect_one()) return;
        load_tokens(p, ring, tile, boxes.of_tokens(step), producer - 1, kProducers - 1 - kPromotes);
        ring.full().arrive();
      });
    }
  }
  ring.wait_until_empty();
  if (elect_one()) {
    if (producer == 0) shared.tiles[ring.index()] = {};
    ring.full().arrive();
  }
  zero_rows_from<uint4>(schedule.rows_in_groups(), p.gemm, threadIdx.x % kWarpgroupSize, kWarpgroupSize);
}

}  // namespace narrowcast
