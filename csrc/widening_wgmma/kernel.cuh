// The widening GEMM for Hopper: 16-bit tokens by narrow weights. Persistent, one block to an SM.
//
// A tile is up to 256 features of one group by up to 128 of its tokens. Each of up to four consumer warpgroups
// takes 64 features: it reads their codes from a ring of stages, widens them in registers, and multiplies them
// by the stage's tokens. While one waits for the tensor cores, the others widen. The tokens are on wgmma's
// variable side, so thin tiles are bound by reading the weights and thick ones by the tensor cores.
//
// Each consumer has a producer warp, which loads its codes and scales, and a share of the tokens.
#pragma once

#include <algorithm>

#include "widening_gemm/variants.cuh"
#include "widening_wgmma/output.cuh"
#include "widening_wgmma/schedule.cuh"

#ifndef NC_VARIANT
#define NC_VARIANT 0
#endif
#ifdef NC_TRACE
#define TRACE(i, who) if (threadIdx.x == (who)) { uint64_t t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); ((uint64_t*)p.tiling.workspace)[-8 * 132 + int(blockIdx.x) * 8 + i] = t; }
#else
#define TRACE(i, who)
#endif

namespace narrowcast {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kMostStages = 14;
constexpr int kBoxTokens = 16;

struct Parameters {
  TensorMap codes, tokens;
  WideningGemm gemm;
  GroupSizes sizes;
  TileShape shape;
  WgmmaTiling tiling;
  Divisor runs_per_scale;
  int steps;  // of a whole tile
  int stages, stage_bytes, tokens_offset;
};

struct alignas(1024) Control {
  Barrier full[kMostStages], empty[kMostStages];
  // Producers run at most a ring ahead, so a task stays here until its sums are written.
  Task tasks[kMostStages + 2];
};

// One warp's position in the ring.
class Ring {
 public:
  __device__ Ring(const Parameters& p, Control& control) : p_(p), control_(control) {}

  __device__ uint8_t* first_stage() const { return reinterpret_cast<uint8_t*>(&control_ + 1); }
  __device__ uint32_t offset() const { return stage_ * p_.stage_bytes; }
  __device__ uint8_t* stage() const { return first_stage() + offset(); }
  __device__ Barrier& full() const { return control_.full[stage_]; }
  __device__ Barrier& empty() const { return control_.empty[stage_]; }
  __device__ Task& task(uint32_t count) const { return control_.tasks[count % (kMostStages + 2)]; }

  __device__ void wait_until_empty() const { empty().wait(lap_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(lap_); }

  __device__ void advance() {
    if (++stage_ < p_.stages) return;
    stage_ = 0;
    lap_ ^= 1;
  }

 private:
  const Parameters& p_;
  Control& control_;
  int stage_ = 0, lap_ = 0;
};

template <typename Widen>
__device__ void load_boxes(const Parameters& p, const Ring& ring, const Tile& tile, int step, int consumer) {
  using Staged = StagedWeights<Widen>;
  const int3 at{step * Staged::kRowBytes, tile.first_feature + consumer * wgmma::kRows, tile.group};
  if (p.tiling.flags & 4) p.codes.load_once(ring.stage() + consumer * Staged::kBytes, at, ring.full());
  else p.codes.load(ring.stage() + consumer * Staged::kBytes, at, ring.full());
  int bytes = Staged::kCodeBytes;
#pragma unroll 1
  for (int box = consumer; box / 2 * kBoxTokens < tile.tokens; box += p.tiling.consumers) {
    const int half = box % 2, token = box / 2 * kBoxTokens;
    p.tokens.load(ring.stage() + p.tokens_offset + (half * round_up(tile.tokens, kBoxTokens) + token) * TensorMap::kRowBytes,
                  {step * kStep + half * kHalfStep, tile.first_token + token, 0}, ring.full());
    bytes += kBoxTokens * TensorMap::kRowBytes;
  }
  ring.full().arrive_expecting(bytes);
}

template <typename Widen>
__device__ void produce(const Parameters& p, Ring ring, Schedule& schedule, int consumer) {
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const Task task = schedule.next();
    const Tile& tile = task.tile;
    ring.wait_until_empty();
    if (consumer == 0 && elect_one()) ring.task(count) = task;
    if (tile.tokens == 0) break;
    if (count == 0) TRACE(1, 0);
    const ScaleLoader<Widen> scales(p.gemm, tile.group, tile.first_feature + consumer * wgmma::kRows);
#pragma unroll 1
    for (int step = task.first_step; step < task.first_step + task.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (elect_one()) load_boxes<Widen>(p, ring, tile, step, consumer);
      if constexpr (Widen::kScaled) {
        const int run = min(step * kStepRuns + lane_id() % kStepRuns, p.gemm.depth / kRun - 1);
        if (!(p.tiling.flags & 8)) scales.load(ring.stage() + consumer * StagedWeights<Widen>::kBytes, p.runs_per_scale.divide(run).quotient);
        ring.full().arrive_after_copies();
      }
    }
  }
  if (elect_one()) ring.full().arrive();
  if (Widen::kScaled) ring.full().arrive();
}

__device__ inline void zero_trailing_rows(const Parameters& p, int first_row) {
  const int threads = p.tiling.consumers * kWarpSize;
  auto* pairs = static_cast<uint32_t*>(p.gemm.output);
  const int64_t row_pairs = p.gemm.features / 2;
#pragma unroll 1
  for (int64_t i = first_row * row_pairs + blockIdx.x * threads + threadIdx.x; i < p.gemm.rows * row_pairs;
       i += gridDim.x * threads) {
    pairs[i] = 0;
  }
}

template <typename Widen, int kTokens>
__device__ __forceinline__ void multiply(const Parameters& p, Ring& ring, const WeightReader<Widen>& reader,
                                         int steps, wgmma::TokenSums& sums) {
  constexpr int kBatch = NC_VARIANT >= 2 && kTokens <= (NC_VARIANT == 2 ? 96 : 64) ? 4 : 2;
  constexpr int kPending = NC_VARIANT == 1 ? kTokens <= 96 : NC_VARIANT == 3 ? kTokens <= 96 : 0;
  const uint64_t first_tokens = wgmma::describe(ring.first_stage() + p.tokens_offset);
#pragma unroll 1
  for (; steps > 0; --steps, ring.advance()) {
    ring.wait_until_full();
    const uint32_t stage = shared_address(ring.stage());
    const uint64_t tokens = first_tokens + ring.offset() / 16;
    const typename WeightReader<Widen>::Half codes[] = {reader.read_half(stage, 0), reader.read_half(stage, 1)};
#pragma unroll
    for (int first = 0; first < 8; first += kBatch) {
      uint32_t weights[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) reader.widen(stage, codes[(first + i) / 4], first + i, weights[i]);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4]));
      wgmma::begin();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int k = first + i;
        wgmma::multiply_registers<Widen::kDType, kTokens>(sums, weights[i], tokens + (k / 4 * kTokens * TensorMap::kRowBytes + k % 4 * 32) / 16);
      }
      wgmma::commit();
      if (first + kBatch < 8) wgmma::wait<kPending>();
    }
    wgmma::wait<0>();
    if (elect_one()) ring.empty().arrive();
  }
  wgmma::pin(sums);
}

template <typename Widen>
__device__ void consume(const Parameters& p, Ring ring, int warp) {
  const WeightReader<Widen> reader(warp);
  // The shuffle shows the compiler that the warp agrees, which keeps the loops in uniform registers.
  const auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    ring.wait_until_full();
    const Task& task = ring.task(count);
    const int tokens = uniform(task.tile.tokens), steps = uniform(task.steps), parts = uniform(task.parts);
    if (tokens == 0) break;
    if (count == 0) TRACE(2, 128);
    Writer<Widen>::prefetch_for(p.gemm, task.tile, warp);
    if (parts > 1) Exchange(p.tiling, warp, task.part, parts).prefetch();

    wgmma::TokenSums sums = {};
    wgmma::pin(sums);
    wgmma::with_width<wgmma::kColumnStep, NC_VARIANT ? 64 : 128>(
        tokens, [&](auto width) { multiply<Widen, width.value>(p, ring, reader, steps, sums); });
    TRACE(3, 128);

    const Writer<Widen> writer(p.gemm, task.tile, warp);
    if (parts == 1) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        if (8 * i >= tokens) break;
        writer.write(i, four_of(sums, i));
      }
    } else {
      const Exchange exchange(p.tiling, warp, uniform(task.part), parts);
      exchange.send(sums, tokens);
      TRACE(4, 128);
      exchange.wait();
      TRACE(5, 128);
      exchange.add_up(tokens, [&](int i, float4 four) { writer.write(i, four); });
    }
    TRACE(6, 128);
  }
}

template <typename Widen>
__global__ void __launch_bounds__((kMostConsumers + 1) * kWarpgroupSize, 1)
    widening_wgmma_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  Control& control = *reinterpret_cast<Control*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0), consumers = p.tiling.consumers;
  TRACE(0, 0);

  if (warp < 4) {
    if (elect_one()) (warp % 2 ? p.tokens : p.codes).prefetch();
    shrink_registers<64>();
    Schedule schedule(p.sizes, p.shape, p.tiling.most_parts, p.steps);
    __syncthreads();
    if (warp >= consumers) return;
    produce<Widen>(p, {p, control}, schedule, warp);
    zero_trailing_rows(p, schedule.rows_in_groups());
  } else {
    if (warp == 4 && lane_id() < p.stages) {
      control.full[lane_id()].init(consumers * (Widen::kScaled ? 1 + kWarpSize : 1));
      control.empty[lane_id()].init(consumers * 4);
      fence_barrier_init();
    }
    __syncthreads();
    grow_registers<104>();
    consume<Widen>(p, {p, control}, warp - 4);
  }
}

// Each format has a file that instantiates this, so that they compile side by side.
template <typename Format>
void launch_format(const WideningGemm& gemm, const WgmmaTiling& tiling, Stream stream) {
  with_widening<Format>(gemm, [&]<typename Widen>(Widen) {
    using Staged = StagedWeights<Widen>;
    const cuuint64_t groups = gemm.groups, rows = gemm.rows, features = gemm.features, depth = gemm.depth;
    const cuuint64_t row_bytes = depth * Format::kBits / 8;
    const int tile_features = tiling.consumers * wgmma::kRows, tokens_offset = tiling.consumers * Staged::kBytes;
    const int stage_bytes = tokens_offset + tiling.tokens * kStep * size_of(gemm.dtype);
    const int stages = std::min<int>((kSharedBytes - sizeof(Control)) / stage_bytes, tiling.stages);
    const Parameters parameters{
        TensorMap(gemm.codes, 1, {row_bytes, features, groups}, {row_bytes, features * row_bytes}, wgmma::kRows, Staged::kRowBytes, tiling.flags & 3),
        TensorMap(gemm.tokens, 2, {depth, rows, 1}, {2 * depth, 2 * rows * depth}, kBoxTokens),
        gemm,
        {gemm.group_sizes, gemm.groups, gemm.rows, gemm.faults},
        {tiling.tokens, tile_features, ceil_div(gemm.features, tile_features)},
        tiling,
        Divisor(gemm.scale_layout.columns / kRun),
        ceil_div(gemm.depth, kStep),
        stages,
        stage_bytes,
        tokens_offset};
    const auto kernel = widening_wgmma_kernel<Widen>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    launch(kernel, {tiling.blocks, (tiling.consumers + 1) * kWarpgroupSize, int(sizeof(Control)) + stages * stage_bytes}, stream, parameters);
  });
}

}  // namespace narrowcast
