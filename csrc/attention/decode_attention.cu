// Decode attention from sm_80 on: one query token per sequence attends to a packed cache, laid out as in
// tile.cuh, on the grid of common/attention/splits.cuh. A long cache is bound by its reading, and a short one
// by the latency of loads that depend on each other.
//
// Each warp has a pipeline of its own, and so waits for no other until the end. The last split also takes the
// recent tokens.
#include <algorithm>

#include "attention/warp_attention.cuh"
#include "common/attention/splits.cuh"
#include "common/ptx/memory.cuh"

namespace narrowcast {
namespace {

constexpr int kPipelineBytes = 9300;  // of a warp, if that makes two stages; more in flight is slower

struct Rotated {
  template <int kCount>
  __device__ static void restore(float (&values)[kCount]) {
    rotate(values);
  }
};

template <typename Tile>
using BasisOf = std::conditional_t<Tile::kBits == 4, Rotated, Unrotated>;

template <typename Tile>
struct WarpPipeline {
  static constexpr int kStages = std::clamp(kPipelineBytes / Tile::kBytes, 2, 8);

  using Stages = uint8_t[kStages][Tile::kBytes];  // and in the end the warp's partials
  static_assert(sizeof(Stages) >= kBlockHeads * sizeof(Partial<Tile::kDims>));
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

// Asks L2 at once for what would otherwise be missed in turn: the table, the query and the recent tokens.
template <typename Tile>
__device__ void prefetch_for(const Cache& cache, const Attention& args, const Split<Tile::kDims>& split) {
  const auto prefetch = [](const void* array, int64_t first_byte, int bytes) {
    const int offset = threadIdx.x * 128;
    if (offset < bytes) prefetch_to_l2(static_cast<const char*>(array) + first_byte + offset);
  };
  const int table_bytes = cache.sequence_pages << (2 + cache.block_table.wide);
  const int head_bytes = Tile::kDims * size_of(args.splits.dtype);
  const auto& recent = RecentTokens<Tile>::of(cache, split.sequence, split.kv_head);
  prefetch(cache.block_table.data, int64_t(split.sequence) * table_bytes, table_bytes);
  prefetch(args.query, (int64_t(split.sequence) * args.splits.heads + split.first_head) * head_bytes,
           split.heads * head_bytes);
  prefetch(recent.tags, 0, sizeof(recent) - sizeof(recent.tiles));
  if (split.index == split.count - 1) prefetch(recent.tiles, 0, sizeof(recent.tiles));
}

template <typename Tile>
__global__ void __launch_bounds__(kAttentionThreads, Tile::kDims > 128 ? 2 : 4)
    attention_kernel(const __grid_constant__ Cache cache, const __grid_constant__ Attention args) {
  using Recent = Tile::Recent;
  constexpr int kStages = WarpPipeline<Tile>::kStages;
  extern __shared__ float4 memory[];
  auto* const pipelines = reinterpret_cast<WarpPipeline<Tile>::Stages*>(memory);
  launch_dependent_grid();
  const Split<Tile::kDims> split(args.splits, cache.heads);
  prefetch_for<Tile>(cache, args, split);
  wait_for_previous_grid();

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int sequence = split.sequence, head = split.kv_head;
  const int length = checked_length(cache, sequence), begin = max(length - args.window, 0);
  const int first = __shfl_sync(kWholeWarp, split.first_token(begin), 0), stride = split.stride();
  auto& pipeline = pipelines[warp];
  TileLoader<Tile> loader(cache, sequence, head, first, stride, length);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) loader.load(pipeline[stage]);

  auto& recent = RecentTokens<Tile>::of(cache, sequence, head);
  const int first_recent = recent.first_of(cache, sequence, head, length),
            packed_end = begin < first_recent ? first_recent : 0;
  const auto is_seen = [&](int token, int end) {
    const Mask& mask = args.visible;
    return token >= begin && token < end &&
           (mask.tokens < 0 ||
            (token < mask.tokens && mask.data[sequence * mask.sequence_stride + token * mask.token_stride]));
  };

  const int own_head = split.first_head + min(lane_id() / 4, split.heads - 1);  // idle lanes repeat the last
  WarpAttention<Tile> attention(args, (int64_t(sequence) * args.splits.heads + own_head) * Tile::kDims);
  const int own = lane_id() % kTileTokens;
  if (split.index == split.count - 1 && warp < kRecentTokens / kTileTokens) {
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

  wait_for_copies<0>();  // of tiles that turned out to be recent
  __syncwarp();
  attention.write(reinterpret_cast<Partial<Tile::kDims>(&)[kBlockHeads]>(pipeline));
  split.template merge<BasisOf<Tile>>(args.splits, reinterpret_cast<Partial<Tile::kDims>*>(memory),
                                      sizeof(pipeline));
}

}  // namespace

void attend(const Cache& cache, const Attention& args, Stream stream) {
  with_tile(cache, [&]<typename Tile>(Tile) {
    launch_splits<Tile::kDims, BasisOf<Tile>>(attention_kernel<Tile>, args.splits, cache.heads,
                                              kAttentionWarps * sizeof(typename WarpPipeline<Tile>::Stages),
                                              stream, cache, args);
  });
}

}  // namespace narrowcast
