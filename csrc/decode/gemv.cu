// The GEMM of a decode step, for a few tokens, with the norm before it and the bias, adapter, activation,
// sum over experts and residual after it.
//
// A block takes some tiles of 16 weight rows. Its warps share out the slots and K, each with a pipeline of
// its own, and meet after each tile to add their sums, in a fixed order. The norm's divisor applies to those
// sums, so nothing waits for it.
//
// It is bound by latency as much as by reading the weights. So a block fills its pipelines before it waits
// for the previous kernel, and a small weight is all in shared memory by the time that its tokens exist.
#include "common/gated_activation.cuh"
#include "common/launch_early.cuh"
#include "decode/gemv_addends.cuh"
#include "decode/gemv_loader.cuh"
#include "decode/gemv_mma.cuh"

namespace narrowcast {

constexpr int kMaxThreads = 1024;

// Adds the warps' sums of a tile, and stores them. A thread takes one row for one token.
template <typename Format>
class GemvEpilogue {
  using Layout = GemvLayout<Format>;

 public:
  __device__ GemvEpilogue(const GemvArguments<Format>& args, const BlockTiles& tiles, int first_m, int m)
      : gemv_(args.gemv), layout_(args.layout), tiles_(tiles), first_m_(first_m), m_(m) {}

  __device__ bool has_work(int warp) const { return 2 * warp < m_; }

  // Loads the residual, ahead of the tile's work.
  __device__ void start(int tile) {
    const int row = threadIdx.x % kTileN, is_gated = gemv_.activation.up_offset > 0;
    const int column = tiles_.first_output + tile * (kTileN >> is_gated) + (row >> (up_distance() == 1));
    const bool stores = token() < m_ && column < tiles_.end_output && !(row & up_distance());
    at_ = stores ? (first_m_ + token()) * gemv_.output_n + column : -1;
    if (stores && gemv_.residual.values) residual_ = static_cast<const uint16_t*>(gemv_.residual.values)[at_];
  }

  __device__ void store(const char* sums, const char* memory) const {
    const int warps = blockDim.x / kWarpSize, own = min(token(), m_ - 1);
    const auto total = [](const char* first, int count, int stride) {
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < count; ++i) sum += *reinterpret_cast<const float*>(first + i * stride);
      return sum;
    };
    sums += own * Layout::kSumsPitch + threadIdx.x % kTileN * sizeof(float);
    float value = total(sums, warps, layout_.part_bytes);
    if (gemv_.norm.weight) {
      const float squares =
          total(memory + layout_.squares_at + own * sizeof(float), warps, kTileM * sizeof(float));
      value *= rsqrtf(__fdividef(squares, gemv_.k) + gemv_.norm.epsilon);
    }
    if (gemv_.has_addends)
      value += total(sums + warps * layout_.part_bytes, gemv_.routing.per_output, layout_.part_bytes);
    if (up_distance())
      value = activate(gemv_.activation, value, __shfl_xor_sync(kWholeWarp, value, up_distance()));
    if (gemv_.residual.gate) value *= sigmoid(gemv_.residual.gate[first_m_ + own]);
    value = fmaf(value, gemv_.residual.scale, unpack_pair(gemv_.dtype, residual_).x);
    if (at_ >= 0) store_value(gemv_.output, gemv_.output_dtype, at_, value);
  }

 private:
  __device__ static int token() { return threadIdx.x / kTileN; }

  // From a gate's row of the tile to its up's.
  __device__ int up_distance() const {
    return tiles_.step == kHalfTile ? kHalfTile : gemv_.activation.up_offset;
  }

  const Gemv& gemv_;
  const Layout& layout_;
  const BlockTiles& tiles_;
  const int first_m_, m_;
  int at_;
  uint32_t residual_ = 0;
};

// Leaves a warp's part of a tile for the epilogue: `sums` of row lane / 4 in one half, for two tokens.
template <typename Format>
__device__ void leave_sums(char* part, bool high, float2 sums, int m) {
  const int token = lane_id() % 4 * 2;
  char* own =
      part + token * GemvLayout<Format>::kSumsPitch + (high * kHalfTile + lane_id() / 4) * sizeof(float);
  if (token < m) *reinterpret_cast<float*>(own) = sums.x;
  if (token + 1 < m) *reinterpret_cast<float*>(own + GemvLayout<Format>::kSumsPitch) = sums.y;
}

template <typename Format>
__global__ void __launch_bounds__(kMaxThreads, 1)
    gemv_kernel(const __grid_constant__ GemvArguments<Format> args) {
  extern __shared__ __align__(128) char memory[];
  const auto& [codes, gemv, layout] = args;
  const Routing& routing = gemv.routing;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0), warps = blockDim.x / kWarpSize;
  const int first_m = blockIdx.x * gemv.tiling.tokens, m = min(gemv.m - first_m, gemv.tiling.tokens);
  const int in_block = small_quotient(warp, gemv.tiling.slices), slice = warp - in_block * gemv.tiling.slices;
  const int slot = first_m * routing.per_output + in_block;
  // Blocks that read the same weights are neighbours, so all but one find them in L2.
  const BlockTiles tiles(gemv, blockIdx.y);
  if constexpr (kUsesTma) {
    if (threadIdx.x < 2) codes[tiles.matrix(threadIdx.x)].prefetch();
  }
  char* own = memory + warp * layout.warp_bytes;
  const GemvTokens<Format> tokens(gemv, layout, slice * kStageK, own + layout.tokens_at);
  if (gemv.norm.weight) tokens.load(gemv.norm.weight, layout.token_rows - 1, 1);

  // The first GEMM of the experts needs the router's choice to find its weights. The next ones start only
  // after that wait, so they can read the choice at once.
  if (!routing.is_ready) wait_for_previous_grid();
  const int expert = routing.ids ? __ldcg(routing.ids + slot) : 0;
  const bool has_expert = unsigned(expert) < routing.experts, adds = gemv.has_addends && slice == 0;
  const float weight = routing.weights && has_expert ? __ldcg(routing.weights + slot) : 1;
  const int first_column = has_expert ? slice * kStageK : gemv.k;
  GemvLoader<Format> loader(
      args, tiles, expert, first_column, shared_address(own),
      reinterpret_cast<Barrier*>(memory + layout.barriers_at) + warp * gemv.tiling.stages);
  loader.fill();
  if (!gemv.tiling.holds_next) launch_dependent_grid();
#pragma unroll 1
  for (int i = 0; adds && has_expert && i < 2 * tiles.count; ++i)
    RowAddends(gemv, tiles, expert, i / 2, i % 2).prefetch();
  const auto* input =
      static_cast<const uint16_t*>(gemv.tokens) + small_quotient(slot, routing.per_input) * gemv.k;
  const GemvMma<Format> warp_mma(gemv.scale_layout, m);
  GemvEpilogue<Format> epilogue(args, tiles, first_m, m);

  wait_for_previous_grid();
  if (gemv.tiling.holds_next) launch_dependent_grid();
  tokens.load(input, 0, m);
  commit_copies();
  if (epilogue.has_work(warp)) epilogue.start(0);
  wait_for_copies<0>();
  const float squares = tokens.convert(m, weight);
  if (lane_id() < kTileM)
    reinterpret_cast<float*>(memory + layout.squares_at)[warp * kTileM + lane_id()] = squares;

#pragma unroll 1
  for (int tile = 0; tile < tiles.count; ++tile) {
    char* parts = memory + layout.sums_at + tile % 2 * layout.sums_bytes;
    if (adds) {
#pragma unroll
      for (int high = 0; high < 2; ++high) {
        const float2 pair = has_expert ? RowAddends(gemv, tiles, expert, tile, high).load(slot, m) : float2{};
        leave_sums<Format>(parts + (warps + in_block) * layout.part_bytes, high,
                           {weight * pair.x, weight * pair.y}, m);
      }
    }
    float sums[4] = {};
    uint32_t rows = shared_address(own) + layout.tokens_at;
#pragma unroll 1
    for (int column = first_column; column < gemv.k; column += gemv.tiling.slices * kStageK) {
      warp_mma.multiply(loader.wait(), rows, column, sums);
      loader.refill();
      rows += layout.token_rows * layout.kTokenPitch;
    }
    leave_sums<Format>(parts + warp * layout.part_bytes, false, {sums[0], sums[1]}, m);
    leave_sums<Format>(parts + warp * layout.part_bytes, true, {sums[2], sums[3]}, m);
    __syncthreads();
    if (epilogue.has_work(warp)) {
      epilogue.store(parts, memory);
      if (tile + 1 < tiles.count) epilogue.start(tile + 1);
    }
  }
}

template <typename Format>
void launch_gemv(const Gemv& gemv, Stream stream) {
  GemvArguments<Format> args{{}, gemv, gemv};
  const int row_bytes = gemv.k / 8 * Format::kBits, tiles = gemv.tiling.tiles;
  const bool uses_tma = attributes_of(gemv_kernel<Format>).ptxVersion == 90;
  int blocks = 0;
  for (int i = 0; i < gemv.count; ++i) {
    const Matrix& matrix = gemv.matrices[i];
    blocks += ceil_div(matrix.n, tiles * kTileN);
    if (!uses_tma) continue;
    args.codes[i] = {matrix.codes,
                     {{row_bytes / 4, 4, GemvLayout<Format>::kRowPitch / 4},
                      {int64_t(gemv.routing.experts) * matrix.n, row_bytes, kHalfTile}}};
  }
  const Grid grid{.blocks = ceil_div(gemv.m, gemv.tiling.tokens),
                  .threads = gemv.tiling.slices * gemv.routing.per_output * kWarpSize,
                  .shared_bytes = std::max(args.layout.bytes, gemv.tiling.min_shared_bytes),
                  .rows = has_split_tiles(gemv) ? ceil_div(gemv.output_n, tiles * kHalfTile) : blocks};
  launch_early(gemv_kernel<Format>, grid, stream, args);
}

void gemv(const std::string& format, const Gemv& gemv, Stream stream) {
  if (format.empty() && gemv.dtype == DType::kBFloat16)
    return launch_gemv<Unquantized<DType::kBFloat16>>(gemv, stream);
  if (format.empty()) return launch_gemv<Unquantized<DType::kFloat16>>(gemv, stream);
  if (gemv.scale_layout.needs_correction()) return launch_gemv<CompactInt4>(gemv, stream);
  with_any_format(format, [&]<typename Format>(Format) {
    if constexpr (Format::kBits <= 8) return launch_gemv<Format>(gemv, stream);
    throw std::invalid_argument("the decode GEMM takes formats of at most 8 bits");
  });
}

}  // namespace narrowcast
