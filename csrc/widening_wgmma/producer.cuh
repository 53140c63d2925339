// A producer warp loads the codes and scales of the consumer with its number, and a quarter of the tokens.
#pragma once

#include "widening_wgmma/block.cuh"

namespace narrowcast {

constexpr int kBoxTokens = 16;

template <typename Widen, int kMostTokens>
__device__ void load_boxes(const Parameters& p, const Ring& ring, const Tile& tile, int step, int producer) {
  using Staged = StagedWeights<Widen>;
  int bytes = 0;
  if (producer < p.tiling.consumers) {
    uint8_t* target = ring.stage() + producer * Staged::kBytes;
    const int byte = step * Staged::kRowBytes, feature = tile.first_feature + producer * wgmma::kRows;
    p.gemm.gate.partner ? p.codes.load_folded(target, {byte, feature >> 1, tile.group}, ring.full())
                        : p.codes.load(target, {byte, feature, tile.group}, ring.full());
    bytes = Staged::kCodeBytes;
  }
  const int half = producer % 2;
  uint8_t* rows =
      ring.stage() + p.tokens_offset + half * width_for<kMostTokens>(tile.tokens) * TensorMap::kRowBytes;
#pragma unroll 1
  for (int token = (producer < 2) * kBoxTokens; token < tile.tokens; token += 2 * kBoxTokens) {
    p.tokens.load(rows + token * TensorMap::kRowBytes,
                  {step * kStep + half * kHalfStep, tile.first_token + token, 0}, ring.full());
    bytes += kBoxTokens * TensorMap::kRowBytes;
  }
  ring.full().arrive_expecting(bytes);
}

template <typename Widen, int kMostTokens>
__device__ void produce(const Parameters& p, Control& control, TileFinder& tiles, const Split& split,
                        int producer) {
  using Staged = StagedWeights<Widen>;
  Ring ring = control.ring(p);
  const bool loads_scales = Widen::kScaled && producer < p.tiling.consumers;
  Task task;
  int index = split.first_task(p.steps, task);
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const Tile& tile = task.tile = tiles.at(index);
    ring.wait_until_empty();
    if (producer == 0 && elect_one()) control.task(count) = task;
    if (tile.tokens == 0) break;
#pragma unroll 1
    for (int step = task.first_step; step < task.end_step; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (loads_scales && (step == task.first_step || starts_page(step, p.gemm.scale_layout))) {
        load_page(p.gemm, tile.group, tile.first_feature + producer * wgmma::kRows, step,
                  shared_address(ring.stage()) + producer * Staged::kBytes + Staged::kCodeBytes);
        ring.full().expect_copies();
        __syncwarp();
      }
      if (elect_one()) load_boxes<Widen, kMostTokens>(p, ring, tile, step, producer);
    }
    index = index < split.odd_tiles ? split.odd_tiles + blockIdx.x : index + gridDim.x;
    task = {{}, 0, p.steps, 0, 1};
  }
  if (elect_one()) ring.full().arrive();
  zero_rows_from<uint32_t>(tiles.rows_in_groups(), p.gemm, threadIdx.x, kWarpgroupSize);
}

}  // namespace narrowcast
