// The producers: warp i loads the codes and scales of consumer i, and a quarter of the tokens.
#pragma once

#include "gemm/weight_only.cuh"
#include "gemm/weight_only_sm90/block.cuh"

namespace narrowcast {

constexpr int kBoxM = 16;
constexpr int kEarlySteps = 2;  // with more, the loads of the kernel before queue behind them

__device__ inline bool needs_scales(const Parameters& p, const Task& task, int step) {
  return step == task.first_step || starts_scale_chunk(step * kStep, p.gemm().scale_layout);
}

// The whole warp calls this.
template <typename Dequant>
__device__ void load_scales(const Parameters& p, const Pipeline& pipeline, const Task& task, int step,
                            int producer) {
  using Staged = StagedWeights<Dequant>;
  using Format = Dequant::Format;
  const Gemm& gemm = p.gemms[task.gemm];
  const int group = task.tile.group, n = task.tile.first_n + producer * wgmma::kRows;
  const uint32_t own = shared_address(pipeline.stage()) + producer * Staged::kBytes;
  constexpr auto load = kHasGlobalScale<Format> ? load_nvfp4_scale_chunk : load_scale_chunk<>;
  load(gemm, group, n, step * kStep, own + Staged::kCodeBytes);
  if (kIsCompact<Format> && p.gemm().scale_layout.zeros_at)
    load_zeros_chunk(gemm, group, n, step * kStep, own + Staged::kZerosAt);
  pipeline.full().expect_copies();
  __syncwarp();
}

template <typename Dequant>
__device__ void load_codes(const Parameters& p, const Pipeline& pipeline, const Task& task, int step,
                           int producer) {
  using Staged = StagedWeights<Dequant>;
  const Tile& tile = task.tile;
  uint8_t* target = pipeline.stage() + producer * Staged::kBytes;
  const int byte = step * Staged::kRowBytes, n = tile.first_n + producer * wgmma::kRows;
  p.gemm().gated() ? p.codes[0].load_5d(target, {byte, n >> 1, tile.group}, pipeline.full(), p.eviction)
                   : p.codes[task.gemm].load(target, {byte, n, tile.group}, pipeline.full(), p.eviction);
}

template <typename Dequant, int kMaxTileM>
__device__ void load_boxes(const Parameters& p, const Pipeline& pipeline, const Task& task, int step,
                           int producer, bool has_weights) {
  const Tile& tile = task.tile;
  int bytes = 0;
  if (producer < p.tiling.consumers) {
    if (!has_weights) load_codes<Dequant>(p, pipeline, task, step, producer);
    bytes = StagedWeights<Dequant>::kCodeBytes;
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

// Loads the weights of the first stages, and waits for the kernel that writes the tokens. Returns the first
// step whose weights are still to be loaded.
template <typename Dequant>
__device__ int start_early(const Parameters& p, Pipeline pipeline, const Task& task, int producer) {
  const int end = task.tile.m && producer < p.tiling.consumers
                      ? min(task.end_step, task.first_step + min(p.pipeline.stages, kEarlySteps))
                      : 0;
#pragma unroll 1
  for (int step = task.first_step; step < end; ++step, pipeline.advance()) {
    if (Dequant::kScaled && needs_scales(p, task, step))
      load_scales<Dequant>(p, pipeline, task, step, producer);
    if (elect_one()) load_codes<Dequant>(p, pipeline, task, step, producer);
  }
  wait_for_previous_grid();
  launch_dependent_grid();  // only now, so that the next kernel may read at once what this one reads
  return end;
}

template <typename Dequant, int kMaxTileM>
__device__ void produce(const Parameters& p, Control& control, TileScheduler& tiles, const SplitK& split_k,
                        int producer) {
  constexpr bool kIsSmall = kMaxTileM == kSmallTileM;  // a large tile has one GEMM, and never starts early
  Pipeline pipeline = control.pipeline(p);
  const bool loads_scales = Dequant::kScaled && producer < p.tiling.consumers;
  Task task;
  int index = split_k.first_task(p.steps, task);
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    Tile& tile = task.tile = tiles.at(index);
#pragma unroll 1
    while (kIsSmall && tile.first_n >= p.gemms[task.gemm].n)
      tile.first_n -= round_up(p.gemms[task.gemm++].n, p.shape.n);
    pipeline.wait_until_empty();
    if (producer == 0 && elect_one()) control.task(count) = task;
    const bool is_early = kIsSmall && count == 0 && p.gemm().starts_early;
    const int loaded = is_early ? start_early<Dequant>(p, pipeline, task, producer) : 0;
    if (tile.m == 0) break;
#pragma unroll 1
    for (int step = task.first_step; step < task.end_step; ++step, pipeline.advance()) {
      pipeline.wait_until_empty();
      const bool has_weights = kIsSmall && step < loaded;
      if (loads_scales && !has_weights && needs_scales(p, task, step))
        load_scales<Dequant>(p, pipeline, task, step, producer);
      if (elect_one()) load_boxes<Dequant, kMaxTileM>(p, pipeline, task, step, producer, has_weights);
    }
    index = index < split_k.tail_tiles ? split_k.tail_tiles + blockIdx.x : index + gridDim.x;
    task = {{}, 0, p.steps, 0, 1};
  }
  if (elect_one()) pipeline.full().arrive();
  zero_rows_from<uint32_t>(tiles.rows_in_groups(), p.gemm(), p.gemm().output_n(), threadIdx.x,
                           kWarpgroupSize);
}

}  // namespace narrowcast
