// The consumers: a warpgroup dequantizes 64 rows of each stage's weights in registers, and multiplies them by
// the stage's tokens. While one waits for the tensor cores, the others dequantize.
#pragma once

#include "gemm/weight_only_sm90/block.cuh"
#include "gemm/weight_only_sm90/split_k.cuh"

namespace narrowcast {

// Prefetches the first stage's codes into L2. The first TMA load is a microsecond away, and without groups
// the idle consumers already know what it will read.
template <typename Dequant>
__device__ void prefetch_first_codes(const Parameters& p, int thread) {
  if (p.sizes.sizes.data || thread >= p.shape.n) return;
  Task task;
  const int m_tiles = min(small_quotient(p.gemm().m - 1, p.shape.m) + 1, TileScheduler::kPanel);
  const int n = small_quotient(p.split_k.first_task(p.steps, task), m_tiles) * p.shape.n + thread;
  const int64_t code = int64_t(n) * p.gemm().k + task.first_step * kStep;
  if (n < p.gemm().n) prefetch_to_l2(p.gemm().codes + code * Dequant::Format::kBits / 8);
}

// The main loop. kBatch runs are dequantized, then multiplied, then waited for.
template <typename Dequant, int kTileM, int kBatch>
__device__ __forceinline__ void multiply(const Parameters& p, Pipeline& pipeline,
                                         WeightReader<Dequant> reader, int first_step, int end_step,
                                         wgmma::RsSums& sums) {
  const ScaleLayout& layout = p.gemm().scale_layout;
  const uint64_t first_tokens = wgmma::descriptor(pipeline.first_stage() + p.tokens_offset);
#pragma unroll 1
  for (int step = first_step; step < end_step; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    const uint32_t stage = shared_address(pipeline.stage());
    const uint64_t tokens = first_tokens + pipeline.offset() / 16;
    if (Dequant::kScaled && (step == first_step || starts_scale_chunk(step * kStep, layout)))
      reader.read_scale_chunk(stage, step, layout);
    reader.begin_step(step, layout);
#pragma unroll
    for (int first = 0; first < kStepRuns; first += kBatch) {
      uint32_t weights[kBatch][2][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) reader.dequantize_run(stage, first + i, weights[i]);
      wgmma::begin();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int k = 2 * first + i, offset = k / 4 * kTileM * TensorMap::kRowBytes + k % 4 * 32;
        wgmma::multiply_rs<Dequant::kDType, kTileM>(sums, weights[i / 2][i % 2], tokens + offset / 16);
      }
      wgmma::commit();
      wgmma::wait<0>();
    }
    pipeline.empty().arrive();
  }
  wgmma::pin(sums);
}

template <typename Dequant, int kMaxTileM>
__device__ void consume(const Parameters& p, Control& control, int warp) {
  // What fits in registers beside the sums.
  constexpr int kBatch = kMaxTileM == kSmallTileM ? kStepRuns : 1;
  const WeightReader<Dequant> reader(warp);
  Pipeline pipeline = control.pipeline(p);
  // The shuffle shows the compiler that the warp agrees, which keeps the loops in uniform registers.
  const auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    pipeline.wait_until_full();
    const Task& task = control.task(count);
    const int tokens = uniform(task.tile.m), splits = uniform(task.splits);
    const int first_step = uniform(task.first_step), end_step = uniform(task.end_step);
    if (tokens == 0) break;
    // A large tile has no register left for the index.
    const Gemm& gemm = p.gemms[kMaxTileM == kSmallTileM ? uniform(task.gemm) : 0];
    const bool reduces = splits > 1 && !p.paired;
    const float2 held_scales = Epilogue<Dequant, kMaxTileM>::prefetch_for(gemm, task.tile, warp);
    if (reduces) SplitKReduction(p.tiling, warp, task.split, splits).prefetch();

    const auto tile_reader = reader.for_tile(gemm, task.tile.group, task.tile.first_n + warp * kWarpRows);
    wgmma::RsSums sums = {};
    wgmma::pin(sums);
    wgmma::with_width<wgmma::kColumnStep, kMaxTileM>(width_for<Dequant, kMaxTileM>(tokens), [&](auto width) {
      if constexpr (width_for<Dequant, kMaxTileM>(width.value) == width.value) {
        multiply<Dequant, width.value, kBatch>(p, pipeline, tile_reader, first_step, end_step, sums);
      }
    });
    if (p.paired && !reduce_in_cluster<kMaxTileM>(sums, tokens, warp, pipeline.first_stage())) break;

    const Epilogue<Dequant, kMaxTileM> epilogue(gemm, p.tiling.fusion, task.tile, warp, held_scales);
    if (reduces) {
      const SplitKReduction reduction(p.tiling, warp, uniform(task.split), splits);
      reduction.send<kMaxTileM>(sums, tokens);
      reduction.wait();
      reduction.reduce(tokens, epilogue);
    } else {
      epilogue.template write<kMaxTileM / 8>(0, ceil_div(tokens, 8), sums);
    }
  }
}

}  // namespace narrowcast
