// The producers: warp i loads the codes and scales of consumer i, and a quarter of the tokens.
#pragma once

#include "gemm/weight_only.cuh"
#include "gemm/weight_only_sm90/block.cuh"

namespace narrowcast {

constexpr int kBoxM = 16, kEarlySteps = 2;

template <typename Dequant, int kMaxTileM>
__device__ void load_boxes(const Parameters& p, const Pipeline& pipeline, const Tile& tile, int step,
                           int producer) {
  using Staged = StagedWeights<Dequant>;
  int bytes = 0;
  if (producer < p.tiling.consumers) {
    uint8_t* target = pipeline.stage() + producer * Staged::kBytes;
    const int byte = step * Staged::kRowBytes, n = tile.first_n + producer * wgmma::kRows;
    p.gemm.gated() ? p.codes.load_5d(target, {byte, n >> 1, tile.group}, pipeline.full())
                   : p.codes.load(target, {byte, n, tile.group}, pipeline.full());
    bytes = Staged::kCodeBytes;
  }
  const int half = producer % 2;
  uint8_t* rows = pipeline.stage() + p.tokens_offset +
                  half * width_for<Dequant, kMaxTileM>(tile.m) * TensorMap::kRowBytes;
#pragma unroll 1
  for (int token = (producer < 2) * kBoxM; token < tile.m; token += 2 * kBoxM) {
    p.tokens.load(rows + token * TensorMap::kRowBytes,
                  {step * kStep + half * kHalfStep, tile.first_m + token, 0}, pipeline.full());
    bytes += kBoxM * TensorMap::kRowBytes;
  }
  pipeline.full().arrive_expecting(bytes);
}

// Meanwhile, L2 fetches the weights of the first stages.
template <typename Dequant>
__device__ void wait_for_tokens(const Parameters& p, const Task& task) {
  const Tile& tile = task.tile;
  const int end = tile.m ? min(tile.first_n + p.shape.n, p.gemm.n) : 0;
  const int columns = min(task.end_step - task.first_step, kEarlySteps) * kStep;
#pragma unroll 1
  for (int n = tile.first_n + threadIdx.x; n < end; n += kWarpgroupSize)
    prefetch_row<Dequant>(p.gemm, tile.group, n, task.first_step * kStep, columns);
  wait_for_previous_grid();
}

template <typename Dequant, int kMaxTileM>
__device__ void produce(const Parameters& p, Control& control, TileScheduler& tiles, const SplitK& split_k,
                        int producer) {
  using Staged = StagedWeights<Dequant>;
  Pipeline pipeline = control.pipeline(p);
  const bool loads_scales = Dequant::kScaled && producer < p.tiling.consumers;
  Task task;
  int index = split_k.first_task(p.steps, task);
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const Tile& tile = task.tile = tiles.at(index);
    pipeline.wait_until_empty();
    if (producer == 0 && elect_one()) control.task(count) = task;
    if constexpr (kCanStartEarly<Dequant> && kMaxTileM == kSmallTileM) {
      if (count == 0 && p.gemm.starts_early) wait_for_tokens<Dequant>(p, task);
    }
    if (tile.m == 0) break;
#pragma unroll 1
    for (int step = task.first_step; step < task.end_step; ++step, pipeline.advance()) {
      pipeline.wait_until_empty();
      if (loads_scales &&
          (step == task.first_step || starts_scale_chunk(step * kStep, p.gemm.scale_layout))) {
        constexpr auto load =
            kHasGlobalScale<typename Dequant::Format> ? load_nvfp4_scale_chunk : load_scale_chunk;
        load(p.gemm, tile.group, tile.first_n + producer * wgmma::kRows, step * kStep,
             shared_address(pipeline.stage()) + producer * Staged::kBytes + Staged::kCodeBytes);
        pipeline.full().expect_copies();
        __syncwarp();
      }
      if (elect_one()) load_boxes<Dequant, kMaxTileM>(p, pipeline, tile, step, producer);
    }
    index = index < split_k.tail_tiles ? split_k.tail_tiles + blockIdx.x : index + gridDim.x;
    task = {{}, 0, p.steps, 0, 1};
  }
  if (elect_one()) pipeline.full().arrive();
  zero_rows_from<uint32_t>(tiles.rows_in_groups(), p.gemm, p.gemm.output_n(), threadIdx.x, kWarpgroupSize);
}

}  // namespace narrowcast
