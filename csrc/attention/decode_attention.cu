// Decode attention from sm_80 on: one query token per sequence attends to a packed cache, laid out as in
// tile.cuh. Bound by reading the cache.
//
// A block takes one KV head with up to eight of its query heads, and every `splits`-th page, so that
// sequences of any length spread evenly. Each of its warps takes one tile of each page, through a pipeline of
// its own, and so waits for no other until the end. The last split also takes the recent tokens.
#include <algorithm>

#include "attention/warp_attention.cuh"
#include "common/ptx/memory.cuh"

namespace narrowcast {
namespace {

constexpr int kWarps = kPageTokens / kTileTokens, kThreads = kWarps * kWarpSize;
constexpr int kPipelineBytes = 9300;  // of a warp, if that makes two stages; more in flight is slower

template <typename Tile>
struct SharedLayout {
  static constexpr int kStages = std::clamp(kPipelineBytes / Tile::kBytes, 2, 8);
  static constexpr int kPitch = Tile::kDims + 4;

  union Shared {
    uint8_t pipelines[kWarps][kStages][Tile::kBytes];
    float partials[kWarps][kBlockHeads][kPitch];
  };
};

// Each call starts copying a warp's next tile, if it has one. A page's number is read a call ahead.
template <typename Tile>
class TileLoader {
 public:
  __device__ TileLoader(const Cache& cache, int sequence, int head, int token, int stride, int end)
      : cache_(cache), sequence_(sequence), head_(head), stride_(stride), end_(end), token_(token) {
    look_up_page();
  }

  __device__ void load(uint8_t* stage) {
    if (token_ < end_) {
      const uint8_t* tile = Tile::find(cache_, check_page(cache_, page_) ? page_ : 0, head_, token_);
#pragma unroll
      for (int first = 0; first < Tile::kBytes; first += kWarpSize * 16) {
        const int offset = first + lane_id() * 16;
        if (offset < Tile::kBytes) copy_16_bytes<256>(shared_address(stage) + offset, tile + offset);
      }
      token_ += stride_;
      look_up_page();
    }
    commit_copies();
  }

 private:
  __device__ void look_up_page() {
    if (token_ < end_) page_ = page_of(cache_, sequence_, token_);
  }

  const Cache& cache_;
  const int sequence_, head_, stride_, end_;
  int token_;
  int64_t page_ = 0;
};

template <typename Tile>
__device__ void merge_warps(const float (&partials)[kWarps][kBlockHeads][SharedLayout<Tile>::kPitch],
                            int heads, float* target, int64_t pitch) {
  for (int head = threadIdx.x / kWarpSize; head < heads; head += kWarps) {
    float max_score = kNoScore, shares[kWarps];
#pragma unroll
    for (const auto& partial : partials) max_score = fmaxf(max_score, partial[head][Tile::kDims]);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      shares[warp] = exp2f(partials[warp][head][Tile::kDims] - max_score);
    for (int i = lane_id(); i < Tile::kDims + 2; i += kWarpSize) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum = fmaf(shares[warp], partials[warp][head][i], sum);
      target[head * pitch + i] = i == Tile::kDims ? max_score : sum;
    }
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads, Tile::kDims > 128 ? 2 : 4)
    attention_kernel(const __grid_constant__ Cache cache, const __grid_constant__ Attention args) {
  using Recent = Tile::Recent;
  constexpr int kStages = SharedLayout<Tile>::kStages;
  extern __shared__ float4 memory[];
  auto& shared = *reinterpret_cast<SharedLayout<Tile>::Shared*>(memory);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0), split = blockIdx.y;

  const int group = args.heads / cache.heads, teams = ceil_div(group, kBlockHeads), team = blockIdx.x % teams;
  const int sequence = blockIdx.x / teams / cache.heads, head = blockIdx.x / teams % cache.heads;
  const int heads = min(group - team * kBlockHeads, kBlockHeads);
  const int64_t first_head = int64_t(sequence) * args.heads + head * group + team * kBlockHeads;

  const int length = checked_length(cache, sequence), begin = max(length - args.window, 0);
  auto& recent = RecentTokens<Tile>::of(cache, sequence, head);
  const int first_recent = recent.first_of(cache, sequence, head, length),
            packed_end = begin < first_recent ? first_recent : 0;
  const int first = (begin / kPageTokens + split) * kPageTokens + warp * kTileTokens,
            stride = args.splits * kPageTokens;
  const auto is_seen = [&](int token, int end) {
    const Mask& mask = args.visible;
    return token >= begin && token < end &&
           (mask.tokens < 0 ||
            (token < mask.tokens && mask.data[sequence * mask.sequence_stride + token * mask.token_stride]));
  };

  auto& pipeline = shared.pipelines[warp];
  TileLoader<Tile> loader(cache, sequence, head, first, stride, packed_end);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) loader.load(pipeline[stage]);

  WarpAttention<Tile> attention(args,
                                lane_id() / 4 < heads ? (first_head + lane_id() / 4) * Tile::kDims : -1);
  const int own = lane_id() % kTileTokens;
  if (split == args.splits - 1 && warp < kRecentTokens / kTileTokens) {
    const int slot = warp * kTileTokens,
              token = length - 1 - ((length - 1 - slot - own) & (kRecentTokens - 1));
    attention.template attend_to<Recent>(
        recent.tiles[warp], __ballot_sync(kWholeWarp, token >= first_recent && is_seen(token, length)));
  }

  bool seen = is_seen(first + own, packed_end);
#pragma unroll 1
  for (int token = first, full = 0, empty = kStages - 1; token < packed_end; token += stride) {
    const uint32_t all_seen = __ballot_sync(kWholeWarp, seen);
    seen = is_seen(token + stride + own, packed_end);
    wait_for_copies<kStages - 2>();
    __syncwarp();
    loader.load(pipeline[empty]);
    attention.template attend_to<Tile>(pipeline[full], all_seen);
    empty = full, full = full + 1 == kStages ? 0 : full + 1;
  }

  __syncthreads();
  attention.write(shared.partials[warp][0], SharedLayout<Tile>::kPitch);
  __syncthreads();
  constexpr int kPartial = Tile::kDims + 2;
  merge_warps<Tile>(shared.partials, heads, args.partials + (first_head * args.splits + split) * kPartial,
                    args.splits * kPartial);
}

}  // namespace

void attend(const Cache& cache, const Attention& args, Stream stream) {
  const int64_t blocks = int64_t(cache.batch) * cache.heads * ceil_div(args.heads / cache.heads, kBlockHeads);
  with_tile(cache, [&]<typename Tile>(Tile) {
    constexpr int kBytes = sizeof(typename SharedLayout<Tile>::Shared);
    check(cudaFuncSetAttribute(attention_kernel<Tile>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
    launch(attention_kernel<Tile>, {blocks, kThreads, kBytes, 1, args.splits}, stream, cache, args);
  });
}

}  // namespace narrowcast
