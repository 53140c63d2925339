// Dequantizes the cache, to the values that attention sees. A block copies one head's page to shared memory,
// in which a token's codes are scattered, and a thread then gathers eight dims of a key or a value at a time.
// Bound by the writes.
#include "attention/tile.cuh"
#include "common/formats.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 256, kPiece = 8;

// Reads a token's values from `dim` on, which is a multiple of kPiece.
template <typename Tile>
__device__ void read(const uint8_t* tile, int side, uint32_t token, uint32_t dim, float (&values)[kPiece]) {
  const uint8_t* const first = tile + Tile::code_at(side, token, dim);
  const auto code = [&](int i) { return first + Tile::code_at(side, 0, i) - Tile::code_at(side, 0, 0); };
  if constexpr (Tile::kBits == 16) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = load_value(code(i), DType::kBFloat16, 0);
  } else {
    const uint8_t* const both = tile + Tile::scale_at(side, dim * Tile::kGroups / Tile::kDims, token);
    const auto [scale, shift] = unpack_pair(DType::kBFloat16, *reinterpret_cast<const uint32_t*>(both));
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const uint32_t bytes = *code(i) | *code(i + 1) << 8, nibbles = bytes >> dim / 8 % 2 * 4;
      const float2 steps = Tile::kBits == 8 ? Fp8E4M3::decode_pair(bytes)
                                            : float2{float(nibbles & 15), float(nibbles >> 8 & 15)};
      values[i] = fmaf(steps.x, scale, shift), values[i + 1] = fmaf(steps.y, scale, shift);
    }
  }
}

// The wanted tokens touch `pages` of each sequence.
template <typename Tile>
__global__ void __launch_bounds__(kThreads, 4)
    dequantize_kernel(Cache cache, void* output, DType dtype, int first, int tokens, int pages) {
  constexpr int kLanes = Tile::kDims / kPiece,
                kVectors = kPageTokens / kTileTokens * Tile::kBytes / sizeof(uint4);
  __shared__ uint4 staged[kVectors];
  const int sequence_head = blockIdx.x / pages, sequence = sequence_head / cache.heads,
            head = sequence_head % cache.heads;
  const int start = (first / kPageTokens + blockIdx.x % pages) * kPageTokens;
  const int64_t page = page_of(cache, sequence, start);
  int length = checked_length(cache, sequence);
  if (max(start, first) < length && check_page(cache, page)) {
    const auto* const source = reinterpret_cast<const uint4*>(Tile::find(cache, page, head, start));
#pragma unroll
    for (int i = 0; i < kVectors; i += kThreads)
      if (i + threadIdx.x < kVectors) staged[i + threadIdx.x] = __ldg(source + i + threadIdx.x);
  } else {
    length = 0;
  }
  auto& recent = RecentTokens<Tile>::of(cache, sequence, head);
  const bool is_near_the_end = start + kPageTokens > length - kRecentTokens;
  const int first_recent = is_near_the_end ? recent.first_of(cache, sequence, head, length) : length;
  const int dim = threadIdx.x % kLanes * kPiece;
  __syncthreads();

#pragma unroll
  for (int side = kKeys; side <= kValues; ++side) {
    const int64_t rows_before = (int64_t(side) * cache.batch * cache.heads + sequence_head) * tokens;
#pragma unroll 2
    for (uint32_t token = threadIdx.x / kLanes; token < kPageTokens; token += kThreads / kLanes) {
      const int position = start + token, row = position - first;
      float values[kPiece] = {};
      if (position < first_recent) {
        const uint8_t* const tile = reinterpret_cast<uint8_t*>(staged) + token / kTileTokens * Tile::kBytes;
        read<Tile>(tile, side, token % kTileTokens, dim, values);
      } else if (position < length) {
        read<typename Tile::Recent>(recent.tile_of(position), side, token % kTileTokens, dim, values);
      }
      if (Tile::kBits == 4) rotate(values);
      const int64_t at = ((rows_before + row) * Tile::kDims + dim) * size_of(dtype);
      if (row >= 0 && row < tokens) store_values(static_cast<uint8_t*>(output) + at, dtype, values);
    }
  }
}

}  // namespace

void dequantize(const Cache& cache, void* output, DType dtype, int first, int tokens, Stream stream) {
  const int pages = ceil_div(int64_t(first % kPageTokens) + tokens, kPageTokens);
  with_tile(cache, [&]<typename Tile>(Tile) {
    launch(dequantize_kernel<Tile>, {int64_t(cache.batch) * cache.heads * pages, kThreads}, stream, cache,
           output, dtype, first, tokens, pages);
  });
}

}  // namespace narrowcast
