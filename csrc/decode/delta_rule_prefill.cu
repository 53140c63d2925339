// A Gated DeltaNet layer over packed chunks of prompts: its convolution, the delta rule, and the gated norm.
//
// The delta rule goes token by token in fp32, bound by its four operations for each value of the state. The
// state's columns are independent, so a block keeps 32 of one head's in registers: a lane has 16 rows of two
// columns, and eight lanes add up a column. Tiles of tokens pass through shared memory.
#include "decode/delta_rule.cuh"

namespace narrowcast {

constexpr int kConvThreads = 128, kConvTokens = 16;
constexpr int kWarps = 4, kTileTokens = 32, kBlockColumns = 32, kRowLanes = 8, kQuadsInLane = 4;

// A thread takes four channels of a few tokens at a time. Only the one that starts a chunk touches the state.
__global__ void __launch_bounds__(kConvThreads) conv_prefill_kernel(const ConvPrefill all) {
  const ConvUpdate& args = all.layer;
  const Chunk chunk = all.chunks.table[blockIdx.y];
  const int across = ceil_div(args.channels, 4 * kConvThreads), part = blockIdx.x / across;
  const int channel = (blockIdx.x % across * kConvThreads + threadIdx.x) * 4, width = args.width;
  if (channel >= args.channels || chunk.first == chunk.end) return;
  const int64_t state = (int64_t(chunk.row) * args.channels + channel) * width;
  // Of `width` values for each channel, those that are `age` before the last.
  const auto load_aged = [&](const void* values, int64_t first, int age) {
    Quad quad{};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (age < width) quad.at[i] = load_value(values, args.dtype, first + (i + 1) * width - 1 - age);
    return quad;
  };
  const auto input = [&](int token) {
    if (token >= chunk.first) return load_quad(args.input, args.dtype, token * args.stride + channel);
    return chunk.position ? load_aged(args.state, state, chunk.first - 1 - token) : Quad{};
  };
  Quad weights[kMaxConvWidth], window[kMaxConvWidth];  // by age
#pragma unroll
  for (int age = 0; age < kMaxConvWidth; ++age) weights[age] = load_aged(args.weight, channel * width, age);

  const int step = gridDim.x / across * kConvTokens;
  for (int first = chunk.first + part * kConvTokens; first < chunk.end; first += step) {
    uint2 pairs[kConvTokens];
#pragma unroll
    for (int i = 0; i < kConvTokens; ++i)
      pairs[i] =
          static_cast<const uint2*>(args.input)[(min(first + i, chunk.end - 1) * args.stride + channel) / 4];
#pragma unroll
    for (int age = 0; age + 1 < kMaxConvWidth; ++age) window[age] = input(first - 1 - age);
#pragma unroll
    for (int i = 0; i < kConvTokens; ++i) {
      Quad sum{};
#pragma unroll
      for (int age = kMaxConvWidth - 1; age >= 0; --age) {
        window[age] = age ? window[age - 1] : unpack_quad(args.dtype, pairs[i]);
#pragma unroll
        for (int j = 0; j < 4; ++j) sum.at[j] = fmaf(window[age].at[j], weights[age].at[j], sum.at[j]);
      }
#pragma unroll
      for (float& value : sum.at) value *= sigmoid(value);
      if (first + i < chunk.end)
        store_quad(args.output, args.dtype, int64_t(first + i) * args.channels + channel, sum);
    }
  }
  if (part > 0) return;
  for (int age = width - 1; age >= 0; --age) {  // the oldest first, since a short chunk shifts the state
    const Quad quad = input(chunk.end - 1 - age);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_value(args.state, args.dtype, state + (i + 1) * width - 1 - age, quad.at[i]);
  }
}

struct TokenTile {
  Quad queries[kTileTokens][kWarpSize], keys[kTileTokens][kWarpSize];  // normalized
  float2 values[kTileTokens][kBlockColumns / 2];
  float2 gates[kTileTokens];  // the decay and beta
};

// Each warp loads a few of the tokens. Past the chunk's `end`, it repeats the last.
__device__ inline void load_tile(TokenTile& tile, const DeltaRule& args, const HeadGates& gates,
                                 int first_column, int first, int end) {
  constexpr int kTokens = kTileTokens / kWarps;
  const HeadColumns columns(args, gates.head);
  const int own = threadIdx.x / kWarpSize * kTokens, lane = lane_id();
  uint2 queries[kTokens], keys[kTokens], values[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const auto* quads = static_cast<const uint2*>(args.qkv) +
                        int64_t(min(first + own + i, end - 1)) * (columns.stride / 4) + lane;
    const bool has_key = lane * 4 < args.key_size;
    const bool has_value = lane * 4 < min(args.value_size - first_column, kBlockColumns);
    queries[i] = has_key ? quads[columns.query / 4] : uint2{};
    keys[i] = has_key ? quads[columns.key / 4] : uint2{};
    values[i] = has_value ? quads[(columns.value + first_column) / 4] : uint2{};
  }
  if (lane < kTokens) {
    const int token = min(first + own + lane, end - 1);
    tile.gates[own + lane] = {gates.decay(args, token), gates.beta(args, token)};
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    Quad query = unpack_quad(args.dtype, queries[i]), key = unpack_quad(args.dtype, keys[i]);
    const float query_unit = unit_of(query) * rsqrtf(args.key_size), key_unit = unit_of(key);
#pragma unroll
    for (int j = 0; j < 4; ++j) query.at[j] *= query_unit, key.at[j] *= key_unit;
    tile.queries[own + i][lane] = query, tile.keys[own + i][lane] = key;
    if (lane * 4 < kBlockColumns)
      reinterpret_cast<Quad*>(tile.values[own + i])[lane] = unpack_quad(args.dtype, values[i]);
  }
}

// A lane's part of the state. Its rows are those of every eighth quad of a key.
using StatePart = float2[kQuadsInLane][4];

// The product of this lane's two columns with a key or a query.
__device__ inline float2 read_state(const StatePart& state, const Quad (&quads)[kQuadsInLane]) {
  float2 sums[2]{};
#pragma unroll
  for (int j = 0; j < kQuadsInLane; ++j) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i % 2].x = fmaf(state[j][i].x, quads[j].at[i], sums[i % 2].x);
      sums[i % 2].y = fmaf(state[j][i].y, quads[j].at[i], sums[i % 2].y);
    }
  }
  float2 sum{sums[0].x + sums[1].x, sums[0].y + sums[1].y};
#pragma unroll
  for (int distance = kWarpSize / kRowLanes; distance < kWarpSize; distance *= 2) {
    sum.x += __shfl_xor_sync(kWholeWarp, sum.x, distance);
    sum.y += __shfl_xor_sync(kWholeWarp, sum.y, distance);
  }
  return sum;
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    delta_rule_prefill_kernel(const DeltaRulePrefill all) {
  __shared__ TokenTile tile;
  constexpr int kPairsInWarp = kWarpSize / kRowLanes;
  const DeltaRule& args = all.layer;
  const Chunk chunk = all.chunks.table[blockIdx.y];
  if (chunk.first == chunk.end) return;
  const int slices = ceil_div(args.value_size, kBlockColumns), head = blockIdx.x / slices;
  const int first_column = blockIdx.x % slices * kBlockColumns, row_lane = lane_id() / kPairsInWarp;
  const int pair = threadIdx.x / kWarpSize * kPairsInWarp + lane_id() % kPairsInWarp;
  const int column = first_column + 2 * pair, rows = column < args.value_size ? args.key_size : 0;
  float* stored =
      args.state + (int64_t(chunk.row) * args.value_heads + head) * args.key_size * args.value_size + column;
  StatePart state{};
  const auto for_each_row = [&](auto action) {
#pragma unroll
    for (int j = 0; j < kQuadsInLane; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = (j * kRowLanes + row_lane) * 4 + i;
        if (row < rows) action(state[j][i], reinterpret_cast<float2&>(stored[row * args.value_size]));
      }
    }
  };
  if (chunk.position) for_each_row([](float2& held, float2& in_memory) { held = in_memory; });

  const HeadGates gates(args, head);
  const int stride = args.value_heads * args.value_size;
  float* output = all.unnormed + int64_t(chunk.first) * stride + head * args.value_size + column;
  for (int first = chunk.first; first < chunk.end; first += kTileTokens) {
    load_tile(tile, args, gates, first_column, first, chunk.end);
    __syncthreads();
    const int count = min(chunk.end - first, kTileTokens);
#pragma unroll 4
    for (int token = 0; token < count; ++token, output += stride) {
      Quad key[kQuadsInLane], query[kQuadsInLane];
#pragma unroll
      for (int j = 0; j < kQuadsInLane; ++j) {
        key[j] = tile.keys[token][j * kRowLanes + row_lane];
        query[j] = tile.queries[token][j * kRowLanes + row_lane];
      }
      const auto [decay, beta] = tile.gates[token];
      const float2 value = tile.values[token][pair], recalled = read_state(state, key);
      const float2 delta{beta * (value.x - decay * recalled.x), beta * (value.y - decay * recalled.y)};
#pragma unroll
      for (int j = 0; j < kQuadsInLane; ++j) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          state[j][i].x = fmaf(key[j].at[i], delta.x, state[j][i].x * decay);
          state[j][i].y = fmaf(key[j].at[i], delta.y, state[j][i].y * decay);
        }
      }
      const float2 result = read_state(state, query);
      if (row_lane == 0 && rows) *reinterpret_cast<float2*>(output) = result;
    }
    __syncthreads();
  }
  for_each_row([](float2& held, float2& in_memory) { in_memory = held; });
}

// A warp takes one head of one token.
__global__ void __launch_bounds__(kWarps* kWarpSize) gated_norm_kernel(const DeltaRulePrefill all) {
  const DeltaRule& args = all.layer;
  const int token = blockIdx.x, head = blockIdx.y * kWarps + threadIdx.x / kWarpSize, size = args.value_size;
  if (head >= args.value_heads) return;
  const int64_t instance = int64_t(token) * args.value_heads + head;
  store_gated(args, instance, lanes_quad(all.unnormed, DType::kFloat32, instance * size, size),
              lanes_quad(args.z.values, args.dtype, token * args.z.stride + head * size, size),
              lanes_quad(args.norm.weight, args.dtype, 0, size));
}

void conv_prefill(const ConvPrefill& all, Stream stream) {
  const int parts = ceil_div(all.layer.tokens, all.chunks.count * kConvTokens);
  const int blocks = ceil_div(all.layer.channels, 4 * kConvThreads) * parts;
  launch(conv_prefill_kernel, {.blocks = blocks, .threads = kConvThreads, .rows = all.chunks.count}, stream,
         all);
}

void delta_rule_prefill(const DeltaRulePrefill& all, Stream stream) {
  const int heads = all.layer.value_heads, slices = ceil_div(all.layer.value_size, kBlockColumns);
  const int threads = kWarps * kWarpSize;
  launch(delta_rule_prefill_kernel, {.blocks = heads * slices, .threads = threads, .rows = all.chunks.count},
         stream, all);
  launch(gated_norm_kernel, {.blocks = all.layer.tokens, .threads = threads, .rows = ceil_div(heads, kWarps)},
         stream, all);
}

}  // namespace narrowcast
