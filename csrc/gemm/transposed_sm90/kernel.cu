// The backward GEMM of frozen weights, for Hopper: output = 16-bit tokens x quantized weights, not
// transposed.
//
// The kernel is persistent, with one block to an SM. A tile is up to 128 of one group's M by 256 of K. Four
// producer warps feed a pipeline to two warpgroups of consumers, which dequantize the weights in registers as
// wgmma's A. It is bound by the tensor cores, or for small groups by the dequantizing.
#include <algorithm>

#include "gemm/transposed_sm90/consumer.cuh"
#include "gemm/transposed_sm90/transposed.h"

namespace narrowcast {
namespace {

constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;

__device__ void load_scales(const Gemm& gemm, int group, int first_n, int first_k,
                            float (&chunks)[kStepN][kScaleChunkWords]) {
  const int log_columns = gemm.scale_layout.log_columns, word = first_k >> log_columns;
  if (1 << log_columns < kConsumerK)
    return load_scale_chunk(gemm, group, first_n, first_k, shared_address(chunks));
  // A row's one word is enough. Filling its whole chunk would take longer than the stage's multiplying.
  for (int row = lane_id(); row < kStepN; row += kWarpSize)
    copy_4_bytes(shared_address(&chunks[row][word % kScaleChunkWords]),
                 gemm.scales_of(group, min(first_n + row, gemm.n - 1)) + word);
}

// A row's chunk gets the two words of a consumer's scales, and then the global scale.
__device__ void load_nvfp4_scales(const Gemm& gemm, int group, int first_n, int first_k,
                                  float (&chunks)[kStepN][kScaleChunkWords]) {
  const int first = first_k >> gemm.scale_layout.log_columns, global = Nvfp4::global_scale_word(gemm.k);
#pragma unroll
  for (int row = lane_id(); row < kStepN; row += kWarpSize) {
    const float* words = gemm.scales_of(group, min(first_n + row, gemm.n - 1));
    copy_4_bytes(shared_address(&chunks[row][0]), words + first);
    copy_4_bytes(shared_address(&chunks[row][1]), words + first + 1);
    copy_4_bytes(shared_address(&chunks[row][2]), words + global);
  }
}

// A warp for each consumer's scales, one for the codes and one for the tokens.
template <typename Format>
__device__ void load_stage(const Parameters& p, const Tile& tile, int first_n, int producer,
                           Shared<Format>& shared, const Pipeline& pipeline) {
  Stage<Format>& stage = shared.stages[pipeline.index()];
  Barrier& full = pipeline.full();
  if (producer < kConsumers) {
    constexpr auto load = kHasGlobalScale<Format> ? load_nvfp4_scales : load_scales;
    const int first_k = min(tile.first_n + producer * kConsumerK, p.gemm.k - 1);
    load(p.gemm, tile.group, first_n, first_k, stage.scales[producer]);
    if (kHasZeroPoint<Format> && p.gemm.scale_layout.zeros_at)
      load_zeros_chunk(p.gemm, tile.group, first_n, first_k,
                       shared_address(shared.zeros[pipeline.index()][producer]));
    full.expect_copies();
    __syncwarp();
    if (elect_one()) full.arrive();
  } else if (producer == kConsumers) {
    if (!elect_one()) return;
    for (int i = 0; i < kConsumers; ++i)
      p.codes.load(stage.codes[i],
                   {(tile.first_n / kConsumerK + i) * Stage<Format>::kRowBytes, first_n, tile.group}, full);
    full.arrive_expecting(sizeof(stage.codes));
  } else if (elect_one()) {
#pragma unroll 1
    for (int m = 0; m < tile.m; m += kBoxM)
      p.tokens.load(stage.tokens + m * TensorMap::kRowBytes, {first_n, tile.first_m + m, 0}, full);
    full.arrive_expecting(round_up(tile.m, kBoxM) * TensorMap::kRowBytes);
  }
}

template <typename Format>
__device__ void produce(const Parameters& p, Shared<Format>& shared, int producer) {
  Pipeline pipeline = shared.pipeline(p);
  const auto load_tile = [&](const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, pipeline.advance()) {
      pipeline.wait_until_empty();
      load_stage(p, tile, step * kStepN, producer, shared, pipeline);
      __syncwarp();
    }
  };
  const int rows_in_groups = for_each_tile(p, load_tile);
  zero_rows_from<uint4>(rows_in_groups, p.gemm, p.gemm.k, threadIdx.x % kWarpgroupSize, kWarpgroupSize);
}

template <typename Format, DType kDType>
__global__ void __launch_bounds__(kThreads, 1) transposed_gemm_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  auto& shared = *reinterpret_cast<Shared<Format>*>(memory);
  static_assert(sizeof(shared) <= kSharedBytes, "too many stages");
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp == 0) shared.barriers.init(kProducers, kConsumers * kWarpgroupSize);
  __syncthreads();

  if (warp >= 4 * kConsumers) {
    shrink_registers<56>();
    produce(p, shared, warp % kProducers);
  } else {
    grow_registers<224>();
    Consumer<Format, kDType> consumer(p, shared, warp);
    for_each_tile(p, [&](const Tile& tile) __attribute__((always_inline)) { consumer.run(tile); });
  }
}

template <typename Format, DType kDType>
void launch_transposed(const Gemm& gemm, int max_blocks, Stream stream) {
  const auto kernel = transposed_gemm_kernel<Format, kDType>;
  // First, because it gives a new thread the context that a TensorMap needs.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<Format>)));
  const int64_t n = gemm.n, k = gemm.k;
  const TileShape shape{kTileM, kConsumers * kConsumerK, ceil_div(gemm.k, kConsumers * kConsumerK)};
  const Parameters parameters{map_codes(gemm, k * Format::kBits / 8, Stage<Format>::kRowBytes, kStepN, 1),
                              {gemm.tokens, {{n, 2, kStepN}, {gemm.m, 2 * n, kBoxM}, {1, 2 * n * gemm.m}}},
                              gemm,
                              {gemm.group_sizes, gemm.groups, gemm.m, gemm.errors},
                              shape,
                              {kStages, sizeof(Stage<Format>)},
                              ceil_div(gemm.n, kStepN)};
  const int64_t max_tiles = int64_t(gemm.m / kTileM + gemm.groups) * shape.n_tiles;
  const int bytes = gemm.scale_layout.zeros_at ? sizeof(Shared<Format>) : offsetof(Shared<Format>, zeros);
  launch(kernel, {std::min<int64_t>(max_tiles, max_blocks), kThreads, bytes}, stream, parameters);
}

}  // namespace

void transposed_gemm(const std::string& format, const Gemm& gemm, int max_blocks, Stream stream) {
  with_any_format(format, [&]<typename Format>(Format) {
    if constexpr (Format::kBits > 8) {
      throw std::invalid_argument("the transposed kernel takes formats of at most 8 bits");
    } else {
      (gemm.dtype == DType::kBFloat16 ? launch_transposed<Format, DType::kBFloat16>
                                      : launch_transposed<Format, DType::kFloat16>)(gemm, max_blocks, stream);
    }
  });
}

}  // namespace narrowcast
