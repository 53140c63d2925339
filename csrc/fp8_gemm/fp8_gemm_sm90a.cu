// The FP8 grouped GEMM for Hopper: persistent, one block to an SM.
//
// A tile is 128 features of one group by up to 256 of its tokens. The weights are on wgmma's fixed side and
// the tokens on its variable side, so a tile costs what its tokens need, in steps of 16: thin groups are
// bound by reading the weights, and thick ones by the tensor cores.
//
// One producer warp walks the schedule and feeds a ring of stages by TMA. Two consumer warpgroups multiply
// 64 features each. In a cluster of two, the blocks take neighbouring features of the same tokens, and each
// loads half of those tokens for both. A spare warp zeroes the rows past the last group.
#include "fp8_gemm/epilogue.cuh"
#include "fp8_gemm/pipeline.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
constexpr int kLoadTokens = 32;  // per TMA box

struct Parameters {
  TensorMap weights, tokens;
  RaggedOutput output;
  Fp8Gemm gemm;
  GroupSizes sizes;
  TileShape shape;  // of a cluster
  Tiling tiling;
  int steps;  // stages per tile
};

struct Shared {
  uint8_t ring[kRingBytes];
  StoreBuffers store_buffers[kConsumers];
  TokenScales token_scales[kConsumers];
  RingControl control;
};
static_assert(sizeof(Shared) <= 227 * 1024, "a Hopper block has 227 KB of shared memory");

__device__ void load_stage(const Parameters& p, const Pipeline& pipeline, const Tile& tile, int depth) {
  const int boxes = ceil_div(tile.tokens, kLoadTokens);
  pipeline.full().arrive_expecting(kWeightBytes + boxes * kLoadTokens * kTileDepth);
  p.weights.load(pipeline.weights(), {depth, tile.first_feature, tile.group}, pipeline.full());
  const bool paired = p.tiling.cluster_size == 2;
  for (int box = paired ? blockIdx.x % 2 : 0; box < boxes; box += p.tiling.cluster_size) {
    uint8_t* target = pipeline.tokens() + box * kLoadTokens * kTileDepth;
    const int3 at{depth, tile.first_token + box * kLoadTokens, 0};
    paired ? p.tokens.load_into_pair(target, at, pipeline.full())
           : p.tokens.load(target, at, pipeline.full());
  }
}

__device__ void produce(const Parameters& p, Shared& shared, Schedule& schedule) {
  Pipeline pipeline(shared.ring, shared.control, p.tiling);
  for (Tile tile; (tile = schedule.next()).tokens > 0;) {
    for (int step = 0; step < p.steps; ++step, pipeline.advance()) {
      pipeline.wait_until_empty();
      if (elect_one()) {
        if (step == 0) pipeline.tile() = tile;
        load_stage(p, pipeline, tile, step * kTileDepth);
      }
    }
  }
  pipeline.wait_until_empty();
  if (elect_one()) {
    pipeline.tile() = {};
    pipeline.full().arrive();
  }
}

template <int kTokens>
__device__ __forceinline__ void multiply_tile(wgmma::Sums& sums, Pipeline& pipeline, int steps,
                                              int consumer) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    const uint64_t weights = wgmma::describe(pipeline.weights() + consumer * wgmma::kRows * kTileDepth);
    const uint64_t tokens = wgmma::describe(pipeline.tokens());
    wgmma::begin();
#pragma unroll
    for (int k = 0; k < kTileDepth / wgmma::kDepth; ++k) {
      wgmma::multiply<kTokens>(sums, weights + k * wgmma::kNextDepth, tokens + k * wgmma::kNextDepth,
                               k > 0 || step > 0);
    }
    wgmma::commit();
    wgmma::wait<1>();  // the tensor cores keep this stage's work while the last one is handed back
    if (step > 0) pipeline.release_previous();
  }
  wgmma::wait<0>();
  wgmma::pin(sums);
  pipeline.release_previous();
}

__device__ void consume(const Parameters& p, Shared& shared, int consumer) {
  Pipeline pipeline(shared.ring, shared.control, p.tiling);
  Epilogue epilogue(p.gemm, p.output, shared.store_buffers[consumer], shared.token_scales[consumer],
                    consumer);
  wgmma::Sums sums = {};
  while (true) {
    pipeline.wait_until_full();
    const Tile tile = pipeline.read_tile();
    if (tile.tokens == 0) break;
    epilogue.fetch(tile);
    wgmma::with_width(tile.tokens,
                      [&](auto width) { multiply_tile<width.value>(sums, pipeline, p.steps, consumer); });
    p.gemm.dtype == DType::kBFloat16 ? epilogue.store<DType::kBFloat16>(tile, sums)
                                     : epilogue.store<DType::kFloat16>(tile, sums);
  }
  epilogue.finish();
}

__device__ void zero_trailing_rows(const Parameters& p) {
  GroupWindow window(p.sizes);
  while (window.advance()) continue;
  const int64_t row_vectors = p.gemm.features / 8;
  for (int64_t i = window.rows_so_far() * row_vectors + blockIdx.x * kWarpSize + lane_id();
       i < p.gemm.rows * row_vectors; i += gridDim.x * kWarpSize) {
    static_cast<uint4*>(p.gemm.output)[i] = {};
  }
}

__global__ void __launch_bounds__(kThreads, 1) fp8_gemm_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the swizzle repeats every 1024 bytes
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int warpgroup = warp / 4;
  const bool paired = p.tiling.cluster_size == 2;

  Schedule schedule(p.sizes, p.shape,
                    p.tiling.cluster_size);  // here, so that the sizes load during the set-up
  if (warp == 1 && elect_one()) {
    p.weights.prefetch();
    p.tokens.prefetch();
    p.output.prefetch();
  }
  if (warp == 2 && elect_one()) shared.control.init(p.tiling.cluster_size);
  paired ? sync_cluster() : __syncthreads();

  if (warpgroup == kConsumers) {
    shrink_registers<72>();
    if (warp % 4 == 0) produce(p, shared, schedule);
    if (warp % 4 == 1) zero_trailing_rows(p);
  } else {
    grow_registers<216>();
    consume(p, shared, warpgroup);
  }
  __syncwarp();
  if (paired) sync_cluster();  // a block's barriers must outlive its partner's last arrival
}

}  // namespace

void fp8_gemm(const Fp8Gemm& gemm, const Tiling& tiling, Stream stream) {
  check(cudaFuncSetAttribute(fp8_gemm_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const cuuint64_t groups = gemm.groups, rows = gemm.rows, features = gemm.features, depth = gemm.depth;
  const int cluster_features = tiling.cluster_size * kTileFeatures;
  const Parameters parameters{
      TensorMap(gemm.weights, 1, {depth, features, groups}, {depth, features * depth}, kTileFeatures),
      TensorMap(gemm.tokens, 1, {depth, rows, 1}, {depth, rows * depth}, kLoadTokens),
      RaggedOutput(gemm, features * size_of(gemm.dtype)),
      gemm,
      {gemm.group_sizes, gemm.groups, gemm.rows, gemm.faults},
      {tiling.tokens, cluster_features, ceil_div(gemm.features, cluster_features)},
      tiling,
      ceil_div(gemm.depth, kTileDepth)};
  launch(fp8_gemm_kernel, {tiling.blocks, kThreads, sizeof(Shared), tiling.cluster_size}, stream, parameters);
}

}  // namespace narrowcast
