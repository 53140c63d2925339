// Decode attention to unquantized pages, with the new token's norms, RoPE and append, on the grid of
// common/attention/splits.cuh. A short cache is bound by latency, and a long one by its reading.
//
// Each warp has a pipeline of its own, and so waits for no other until the end. Only the new token depends on
// the kernel before, so the pipeline is filled ahead of the wait. Each block prepares that token in shared
// memory, so that none reads its slot while the first stores it.
#include "common/attention/splits.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/mma.cuh"
#include "decode/attention.h"
#include "decode/rope.cuh"

namespace narrowcast {
namespace {

// Pieces of 8 dims. The padding keeps eight rows on different banks.
template <int kDims>
using Row = uint4[kDims / 8 + 1];

// A block's query heads, and then the key and the value.
constexpr int kNewRows = kBlockHeads + 2;
template <int kDims>
using NewToken = Row<kDims>[kNewRows];

// The tokens of one KV head of a sequence, in the pages.
struct Past {
  int begin, length, pieces, pitch;
  int64_t first_page, first_piece;

  template <int kDims>
  __device__ Past(const PagedAttention& args, const Split<kDims>& split)
      : length(args.lengths[split.sequence]),
        pieces(args.splits.head_size / 8),
        pitch(args.key.count * pieces),
        first_page(split.sequence * args.table_stride),
        first_piece(split.kv_head * pieces) {
    begin = !args.window   ? 0
            : args.chunked ? length - length % args.window
                           : max(length + 1 - args.window, 0);
  }

  __device__ uint4* find(const PagedAttention& args, Side side, uint32_t token) const {
    const int64_t slot =
        args.block_table[first_page + token / kPageTokens] * kPageTokens + token % kPageTokens;
    return static_cast<uint4*>(side == kKeys ? args.key_pages : args.value_pages) + slot * pitch +
           first_piece;
  }

  // A bit for each token of the tile at `first` that is seen, and lies before `end`.
  __device__ uint32_t in_tile(int first, int end) const {
    const auto before = [&](int limit) { return (1u << min(max(limit - first, 0), kTileTokens)) - 1; };
    return before(end) & ~before(begin);
  }
};

// A warp's keys and values of one tile. Each side is refilled once it has been multiplied, so the other is in
// flight meanwhile. More stages gain nothing, and leave less room for the kernels before and after.
template <int kDims>
class TilePipeline {
  static constexpr int kPieces = kDims / 8;

 public:
  using Stages = Row<kDims>[2][kTileTokens];

  __device__ TilePipeline(const PagedAttention& args, const Past& past, Stages& stages)
      : args_(args), past_(past), stages_(stages) {}

  // Tokens that are not seen become zeros, since a weight of zero would not hide a NaN.
  __device__ void load(Side side, int first) const {
    __syncwarp();
    if (first <= past_.length) {
      const int row = lane_id() / kPieces, piece = lane_id() % kPieces;
      const uint32_t seen = piece < past_.pieces ? past_.in_tile(first, past_.length) >> row : 0;
      const uint4* source = past_.find(args_, side, first) + row * past_.pitch + min(piece, past_.pieces - 1);
#pragma unroll
      for (int i = 0; i < kTileTokens; i += kWarpSize / kPieces) {
        copy_up_to_16_bytes(shared_address(&stages_[side][row + i][piece]), source + i * past_.pitch,
                            seen >> i & 1 ? 16 : 0);
      }
    }
    commit_copies();
  }

  // Puts in the new token, if it belongs to this tile. Returns this lane's address for ldmatrix.
  __device__ uint32_t wait(Side side, int first, const NewToken<kDims>& new_token) const {
    wait_for_copies<1>();
    __syncwarp();
    if (const int row = past_.length - first; row < kTileTokens) {
      if (lane_id() < kPieces) stages_[side][row][lane_id()] = new_token[kBlockHeads + side][lane_id()];
      __syncwarp();
    }
    return shared_address(&stages_[side][lane_id() / 16 * 8 + lane_id() % 8][lane_id() / 8 % 2]);
  }

 private:
  const PagedAttention& args_;
  const Past& past_;
  Stages& stages_;
};

// Lane 4 g + t scores head g against tokens 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 of a tile.
template <DType kDType, int kDims>
class TileAttention {
  static constexpr int kSteps = kDims / 16;

 public:
  __device__ TileAttention(const PagedAttention& args, const NewToken<kDims>& heads) : args_(args) {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i)
      load_matrices(shared_address(&heads[lane_id() % 8][4 * i + lane_id() / 8]), query_[i]);
  }

  __device__ void score(uint32_t keys) {
    float dots[2][4] = {};  // the MMA's lower eight rows are idle
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      uint32_t pairs[4];
      load_matrices(keys + 32 * i, pairs);
      const uint32_t query[] = {query_[i / 2][i % 2 * 2], 0, query_[i / 2][i % 2 * 2 + 1], 0};
      mma<kDType>(dots[0], query, pairs[0], pairs[1]);
      mma<kDType>(dots[1], query, pairs[2], pairs[3]);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) scores_[j] = dots[j / 2][j % 2] * args_.scale;
  }

  // Bit i of `seen` is for token i.
  __device__ void weigh(uint32_t seen) {
    if (args_.softcap) {
#pragma unroll
      for (float& score : scores_)  // tanh
        score = args_.softcap * (1 - __fdividef(2, 1 + __expf(__fdividef(2 * score, args_.softcap))));
    }
    seen >>= lane_id() % 4 * 2;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      scores_[j] = seen >> (j / 2 * 8 + j % 2) & 1 ? scores_[j] * kLog2E : -INFINITY;
    softmax_.weigh(scores_, [](float) {});
  }

  __device__ void add(uint32_t values) {
    const uint32_t first = pack_pair(kDType, scores_[0], scores_[1]),
                   second = pack_pair(kDType, scores_[2], scores_[3]);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      uint32_t pairs[4];
      load_matrices_transposed(values + 32 * i, pairs);
      mma<kDType>(softmax_.sums[i], pairs, first, second);
    }
  }

  __device__ void write(Partial<kDims> (&heads)[kBlockHeads]) const {
    softmax_.write_totals(heads);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      heads[lane_id() % 4 * 2 + i % 2].sums[i / 2 * 8 + lane_id() / 4] = softmax_.sums[i / 4][i % 4];
  }

 private:
  const PagedAttention& args_;
  uint32_t query_[kSteps / 2][4];
  float scores_[4];  // and then their weights
  OnlineSoftmax<kDims> softmax_;
};

// The lanes' parts of a NewToken, in as many passes as its rows need.
template <typename T, int kDims>
class NewTokenLanes {
  static constexpr int kTeam = kDims / 8, kTeams = kAttentionThreads / kTeam;
  static constexpr int kPasses = ceil_div(kNewRows, kTeams);

 public:
  template <typename Table>
  __device__ NewTokenLanes(Table, const PagedAttention& args, const Split<kDims>& split) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = row_in(pass);
      const bool is_query = row < kBlockHeads, exists = is_query ? row < split.heads : row < kNewRows;
      lanes_[pass] = {Table{},
                      is_query             ? args.query
                      : row == kBlockHeads ? args.key
                                           : args.value,
                      args.rotary,
                      row <= kBlockHeads ? args.rotary.size : 0,
                      split.sequence,
                      is_query ? split.first_head + row : split.kv_head,
                      exists ? args.splits.head_size : 0,
                      int(threadIdx.x % kTeam)};
    }
  }

  __device__ void write(NewToken<kDims>& heads) {
#pragma unroll
    for (auto& lane : lanes_) lane.load_values();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      lanes_[pass].finish(__ffs(kTeam) - 1, [&](uint32_t column, uint2 words) {
        if (row_in(pass) < kNewRows) reinterpret_cast<uint2*>(heads[row_in(pass)])[column / 4] = words;
      });
    }
  }

 private:
  __device__ static int row_in(int pass) { return pass * kTeams + threadIdx.x / kTeam; }

  HeadLane<T> lanes_[kPasses];
};

// The experts' weights have pushed these out of L2.
template <typename T, typename Table>
__device__ void prefetch_constants(const PagedAttention& args, int sequence) {
  const int column = threadIdx.x * 16, entry = sequence * args.rotary.table_width + column;
  const int table_bytes = args.table_stride << (2 + args.block_table.wide), byte = threadIdx.x * 32;
  if (byte < table_bytes)
    prefetch_to_l1(static_cast<const char*>(args.block_table.data) + int64_t(sequence) * table_bytes + byte);
  for (const void* weight : {args.query.norm.weight, args.key.norm.weight})
    if (weight && column < args.splits.head_size) prefetch_to_l2(static_cast<const T*>(weight) + column);
  for (const void* table : {args.rotary.cos, args.rotary.sin})
    if (column < args.rotary.table_width) prefetch_to_l2(static_cast<const Table*>(table) + entry);
}

template <typename T, typename Table, int kDims>
__global__ void __launch_bounds__(kAttentionThreads, kDims > 128 ? 2 : 4)
    paged_attention_kernel(const __grid_constant__ PagedAttention args) {
  constexpr DType kDType = std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16;
  extern __shared__ uint4 memory[];  // each warp's stages, and in the end its partials
  __shared__ NewToken<kDims> new_token;
  launch_dependent_grid();
  const Split<kDims> split(args.splits, args.key.count);
  prefetch_constants<T, Table>(args, split.sequence);
  const Past past(args, split);
  const int warp = threadIdx.x / kWarpSize, first = split.first_token(past.begin);
  auto& stages = reinterpret_cast<TilePipeline<kDims>::Stages*>(memory)[warp];
  const TilePipeline<kDims> pipeline(args, past, stages);
#pragma unroll 1
  for (int side = kKeys; side <= kValues; ++side) pipeline.load(Side(side), first);
  NewTokenLanes<T, kDims> lanes(Table{}, args, split);
  const bool appends = split.index == 0 && split.team == 0 && warp >= 2 && lane_id() < past.pieces;
  uint4* const slot = past.find(args, Side(warp % 2), past.length);

  wait_for_previous_grid();
  lanes.write(new_token);
  __syncthreads();
  if (appends) slot[lane_id()] = new_token[kBlockHeads + warp % 2][lane_id()];
  TileAttention<kDType, kDims> attention(args, new_token);
#pragma unroll 1
  for (int token = first; token <= past.length; token += split.stride()) {
    attention.score(pipeline.wait(kKeys, token, new_token));
    pipeline.load(kKeys, token + split.stride());
    attention.weigh(past.in_tile(token, past.length + 1));
    attention.add(pipeline.wait(kValues, token, new_token));
    pipeline.load(kValues, token + split.stride());
  }

  attention.write(reinterpret_cast<Partial<kDims>(&)[kBlockHeads]>(stages));
  split.template merge<Unrotated>(args.splits, reinterpret_cast<Partial<kDims>*>(memory), sizeof(stages));
}

}  // namespace

void paged_attention(const PagedAttention& args, Stream stream) {
  with_rope_types(args.splits.dtype, args.rotary, [&]<typename T, typename Table>(T, Table) {
    with_head_size(args.splits.head_size, [&]<int kDims>() {
      launch_splits<kDims, Unrotated>(paged_attention_kernel<T, Table, kDims>, args.splits, args.key.count,
                                      kAttentionWarps * sizeof(typename TilePipeline<kDims>::Stages), stream,
                                      args);
    });
  });
}

}  // namespace narrowcast
