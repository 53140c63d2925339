// Quantizes tokens into the cache, as ops/attention/reference.py does. A warp takes a key or a value, and a
// lane two neighbouring dims of each 64. Bound by its launch in decoding, and by its shuffles in a prefill.
#include "attention/tile.cuh"
#include "common/formats.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 256, kFits = 2;

// A warp's work: the key or the value of one token. Neighbouring warps share a tile.
struct Row {
  int side, sequence, head, token;

  __device__ Row(const Cache& cache, const Divisor& tokens) : side(blockIdx.y) {
    const auto [sequence_head, remainder] = tokens.divide(global_thread() / kWarpSize);
    sequence = uint32_t(sequence_head) / cache.heads, head = uint32_t(sequence_head) % cache.heads,
    token = remainder;
  }

  static Grid grid(const Cache& cache, int tokens) {
    return {ceil_div(int64_t(cache.batch) * cache.heads * tokens * kWarpSize, kThreads), kThreads, 0, 1, 2};
  }
};

// Returns the scale and the shift, and leaves the codes in `pair`.
__device__ uint32_t encode_int4(float2& pair) {
  float shift = -max_of_lanes(-fminf(pair.x, pair.y));
  float scale = (max_of_lanes(fmaxf(pair.x, pair.y)) - shift) / 15;
  const auto code = [&](float value) {
    return scale > 0 ? fminf(fmaxf(rintf((value - shift) / scale), 0), 15) : 0;
  };
  const float mean = sum_of_lanes(pair.x + pair.y) / kRotated;
#pragma unroll
  for (int fit = 0; fit < kFits; ++fit) {  // by least squares, which clips the tails a little
    const float first = code(pair.x), second = code(pair.y), centre = sum_of_lanes(first + second) / kRotated;
    const float x = first - centre, y = second - centre;
    scale = sum_of_lanes(x * pair.x + y * pair.y) / fmaxf(sum_of_lanes(x * x + y * y), 0.5f);
    shift = mean - scale * centre;
  }
  const uint32_t both = pack_pair(DType::kBFloat16, scale, shift);
  scale = unpack_pair(DType::kBFloat16, both).x, shift = unpack_pair(DType::kBFloat16, both).y;
  pair = {code(pair.x), code(pair.y)};
  return both;
}

template <typename Tile>
__device__ void store_int4(float2 (&pairs)[Tile::kGroups], uint8_t* tile, int side, int token) {
#pragma unroll
  for (int group = 0; group < Tile::kGroups; ++group) {
    const uint32_t both = encode_int4(pairs[group]);
    if (lane_id() == 0) reinterpret_cast<uint32_t&>(tile[Tile::scale_at(side, group, token)]) = both;
    // A byte holds dims d and d + 8.
    const uint32_t own = uint32_t(pairs[group].x) | uint32_t(pairs[group].y) << 8;
    const uint32_t bytes = own | __shfl_down_sync(kWholeWarp, own, 4) << 4;
    const int dim = group * kRotated + 2 * lane_id();
    if (dim % 16 < 8)
      tile[Tile::code_at(side, token, dim)] = bytes, tile[Tile::code_at(side, token, dim + 1)] = bytes >> 8;
  }
}

template <typename Tile, int kPairs>
__device__ void store_fp8(const float2 (&pairs)[kPairs], uint8_t* tile, int side, int token) {
  uint32_t bits = 0;  // as an integer, a NaN is the largest magnitude
#pragma unroll
  for (const float2 pair : pairs)
    bits = max(bits, max(__float_as_uint(pair.x) << 1, __float_as_uint(pair.y) << 1));
  const float amax = __uint_as_float(__reduce_max_sync(kWholeWarp, bits) >> 1);
  const float scale = isfinite(amax) ? up_to_bf16(fmaxf(amax / Fp8E4M3::kLargest, 0x1p-126f)) : NAN;
  if (lane_id() == 0)
    reinterpret_cast<uint32_t&>(tile[Tile::scale_at(side, 0, token)]) = __float_as_uint(scale) >> 16;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const uint32_t bytes = Fp8E4M3::encode_pair(pairs[i].x / scale, pairs[i].y / scale);
    const int dim = i * kRotated + 2 * lane_id();
    tile[Tile::code_at(side, token, dim)] = bytes, tile[Tile::code_at(side, token, dim + 1)] = bytes >> 8;
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads)
    append_kernel(Cache cache, Strided keys, Strided values, DType dtype, Divisor tokens) {
  using Recent = Tile::Recent;
  const Row row(cache, tokens);
  if (row.sequence >= cache.batch) return;
  const Strided given = row.side == kKeys ? keys : values;
  const int64_t first =
      row.sequence * given.sequence_stride + row.head * given.head_stride + row.token * given.token_stride;
  float2 pairs[Tile::kDims / kRotated];
#pragma unroll
  for (int i = 0; i < Tile::kDims / kRotated; ++i) {
    const int64_t at = first + (i * kRotated + 2 * lane_id()) * given.dim_stride;
    pairs[i] = {load_value(given.data, dtype, at), load_value(given.data, dtype, at + given.dim_stride)};
    if (Tile::kBits == 4) pairs[i] = rotate(pairs[i]);
  }

  const int start = checked_length(cache, row.sequence, tokens.value);
  if (start < 0) return;
  const uint32_t position = start + row.token, token = position % kTileTokens;
  const int64_t page = page_of(cache, row.sequence, position);
  if (!check_page(cache, page)) return;

  auto& recent = RecentTokens<Tile>::of(cache, row.sequence, row.head);
  if (row.token == 0 && row.side == kKeys && lane_id() == 0) recent.extend(start, tokens.value);
  const bool is_recent = row.token + kRecentTokens >= tokens.value;
  if (is_recent) {
    uint8_t* const tile = recent.tile_of(position);
#pragma unroll
    for (int i = 0; i < 2 * Tile::kDims / kRotated; ++i) {
      const int dim = i / 2 * kRotated + 2 * lane_id() + i % 2;
      store_value(tile + Recent::code_at(row.side, token, dim), DType::kBFloat16, 0,
                  i % 2 ? pairs[i / 2].y : pairs[i / 2].x);
    }
  }
  uint8_t* const tile = Tile::find(cache, page, row.head, position);
  if constexpr (Tile::kBits == 4) {
    store_int4<Tile>(pairs, tile, row.side, token);
  } else {
    store_fp8<Tile>(pairs, tile, row.side, token);
  }
  if (is_recent && lane_id() == 0)  // which wrote what the tag is made of
    recent.tags[row.side][position % kRecentTokens] = Tile::tag_of(tile, row.side, token);
}

}  // namespace

void append(const Cache& cache, Strided keys, Strided values, DType dtype, int tokens, Stream stream) {
  with_tile(cache, [&]<typename Tile>(Tile) {
    launch(append_kernel<Tile>, Row::grid(cache, tokens), stream, cache, keys, values, dtype,
           Divisor(tokens));
  });
}

}  // namespace narrowcast
