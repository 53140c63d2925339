// A consumer warpgroup widens 64 features of each stage in registers, and multiplies them by the stage's
// tokens. While one waits for the tensor cores, the others widen.
#pragma once

#include "widening_wgmma/block.cuh"
#include "widening_wgmma/exchange.cuh"

namespace narrowcast {

// The first TMA load is a microsecond away. Without groups, the idle consumers know what it will want, and
// set the DRAM going.
template <typename Widen>
__device__ void prefetch_first_codes(const Parameters& p, int thread) {
  if (p.sizes.sizes.data || thread >= p.shape.features) return;
  Task task;
  const int token_tiles = min(small_quotient(p.gemm.rows - 1, p.shape.tokens) + 1, TileFinder::kPanel);
  const int feature =
      small_quotient(p.split.first_task(p.steps, task), token_tiles) * p.shape.features + thread;
  const int64_t code = int64_t(feature) * p.gemm.depth + task.first_step * kStep;
  if (feature < p.gemm.features) prefetch_to_l2(p.gemm.codes + code * Widen::Format::kBits / 8);
}

// kBatch runs are widened, then multiplied, then waited for.
template <typename Widen, int kTokens, int kBatch>
__device__ __forceinline__ void multiply(const Parameters& p, Ring& ring, WeightReader<Widen> reader,
                                         int first_step, int end_step, wgmma::TokenSums& sums) {
  const ScaleLayout& layout = p.gemm.scale_layout;
  const uint64_t first_tokens = wgmma::describe(ring.first_stage() + p.tokens_offset);
#pragma unroll 1
  for (int step = first_step; step < end_step; ++step, ring.advance()) {
    ring.wait_until_full();
    const uint32_t stage = shared_address(ring.stage());
    const uint64_t tokens = first_tokens + ring.offset() / 16;
    if (Widen::kScaled && (step == first_step || starts_page(step, layout))) reader.read_page(stage);
    reader.begin_step(step, layout);
#pragma unroll
    for (int first = 0; first < kStepRuns; first += kBatch) {
      uint32_t weights[kBatch][2][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) reader.widen_run(stage, first + i, weights[i]);
      wgmma::begin();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int k = 2 * first + i, offset = k / 4 * kTokens * TensorMap::kRowBytes + k % 4 * 32;
        wgmma::multiply_registers<Widen::kDType, kTokens>(sums, weights[i / 2][i % 2], tokens + offset / 16);
      }
      wgmma::commit();
      wgmma::wait<0>();
    }
    ring.empty().arrive();
  }
  wgmma::pin(sums);
}

template <typename Widen, int kMostTokens>
__device__ void consume(const Parameters& p, Control& control, int warp) {
  constexpr int kBatch =
      kMostTokens == kThinTokens ? kStepRuns : 1;  // what fits in registers beside the sums
  const WeightReader<Widen> reader(warp);
  Ring ring = control.ring(p);
  // The shuffle shows the compiler that the warp agrees, which keeps the loops in uniform registers.
  const auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    ring.wait_until_full();
    const Task& task = control.task(count);
    const int tokens = uniform(task.tile.tokens), parts = uniform(task.parts);
    const int first_step = uniform(task.first_step), end_step = uniform(task.end_step);
    if (tokens == 0) break;
    const bool exchanges = parts > 1 && !p.paired;
    Writer<Widen>::prefetch_for(p.gemm, task.tile, warp);
    if (exchanges) Exchange(p.tiling, warp, task.part, parts).prefetch();

    wgmma::TokenSums sums = {};
    wgmma::pin(sums);
    wgmma::with_width<wgmma::kColumnStep, kMostTokens>(width_for<kMostTokens>(tokens), [&](auto width) {
      if constexpr (width_for<kMostTokens>(width.value) == width.value) {
        multiply<Widen, width.value, kBatch>(p, ring, reader, first_step, end_step, sums);
      }
    });
    if (p.paired && !add_partner<kMostTokens>(sums, tokens, warp, ring.first_stage())) break;

    const Writer<Widen> writer(p.gemm, task.tile, warp);
    if (exchanges) {
      const Exchange exchange(p.tiling, warp, uniform(task.part), parts);
      exchange.send<kMostTokens>(sums, tokens);
      exchange.wait();
      exchange.add_up(tokens, writer);
    } else {
      writer.template write<kMostTokens / 8>(0, ceil_div(tokens, 8), sums);
    }
  }
}

}  // namespace narrowcast
