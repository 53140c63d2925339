// Reads the cache back, as attention sees it. A warp takes a key or a value, and a lane two neighbouring dims
// of each 64. A block's warps share a tile through L1, and it is bound by those reads.
#include "common/formats.cuh"
#include "kv_cache/tile.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = kTileTokens * kWarpSize;

template <typename Tile>
__device__ float2 read_pair(const uint8_t* tile, int side, uint32_t token, uint32_t dim) {
  const uint8_t *first = tile + Tile::code_at(side, token, dim),
                *second = tile + Tile::code_at(side, token, dim + 1);
  if constexpr (Tile::kBits == 16) {
    return {load_value(first, DType::kBFloat16, 0), load_value(second, DType::kBFloat16, 0)};
  } else {
    const auto* both = reinterpret_cast<const uint32_t*>(
        tile + Tile::scale_at(side, dim * Tile::kGroups / Tile::kDims, token));
    const auto [scale, shift] = unpack_pair(DType::kBFloat16, __ldg(both));
    const uint32_t bytes = __ldg(first) | __ldg(second) << 8, nibbles = bytes >> dim / 8 % 2 * 4;
    const float2 steps = Tile::kBits == 8 ? Fp8E4M3::decode_pair(bytes)
                                          : float2{float(nibbles & 15), float(nibbles >> 8 & 15)};
    return {fmaf(steps.x, scale, shift), fmaf(steps.y, scale, shift)};
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(Cache cache, void* output, DType dtype, int first, Divisor tokens) {
  using Recent = Tile::Recent;
  const Row row(cache, tokens);
  if (row.sequence >= cache.batch) return;
  const int position = first + row.token, token = position % kTileTokens,
            length = checked_length(cache, row.sequence);
  const int64_t page = page_of(cache, row.sequence, position);
  auto& recent = RecentTokens<Tile>::of(cache, row.sequence, row.head);
  const bool packed = position < recent.first_of(length),
             exists = position < length && check_page(cache, page);
  const uint8_t* tile = packed ? Tile::find(cache, page, row.head, position) : recent.tile_of(position);
  const int64_t rows_before =
      ((int64_t(row.side) * cache.batch + row.sequence) * cache.heads + row.head) * tokens.value + row.token;

  float2 pairs[Tile::kDims / kRotated] = {};
#pragma unroll
  for (int i = 0; i < Tile::kDims / kRotated; ++i) {
    const int dim = i * kRotated + 2 * lane_id();
    if (exists)
      pairs[i] = packed ? read_pair<Tile>(tile, row.side, token, dim)
                        : read_pair<Recent>(tile, row.side, token, dim);
  }
#pragma unroll
  for (int i = 0; i < Tile::kDims / kRotated; ++i) {
    const int64_t at = (rows_before * Tile::kDims + i * kRotated) / 2 + lane_id();
    store_pair(output, dtype, at, Tile::kBits == 4 ? rotate(pairs[i]) : pairs[i]);
  }
}

}  // namespace

void dequantize(const Cache& cache, void* output, DType dtype, int first, int tokens, Stream stream) {
  with_tile(cache, [&]<typename Tile>(Tile) {
    launch(dequantize_kernel<Tile>, Row::grid(cache, tokens, kThreads), stream, cache, output, dtype, first,
           Divisor(tokens));
  });
}

}  // namespace narrowcast
