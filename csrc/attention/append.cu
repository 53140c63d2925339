// Quantizes tokens into the cache, as ops/attention/reference.py does. A block takes one tile of one head,
// and a lane 32 neighbouring dims of a key or a value, so that int4's rotation and fits need few shuffles. A
// whole tile is put together in shared memory and stored 16 bytes at a time; part of one is stored in place.
// Bound by its launch in decoding. In a prefill fp8 is bound by memory, and int4 by its arithmetic.
#include "attention/tile.cuh"
#include "common/divide.cuh"
#include "common/formats.cuh"
#include "common/launch_early.cuh"

namespace narrowcast {
namespace {

constexpr int kLaneDims = 32, kFits = 2;

template <typename Tile>
constexpr int kThreads = 2 * kTileTokens * Tile::kDims / kLaneDims;

using Values = float[kLaneDims];

// A lane's codes in the tile's order: a half word holds those of dim d, d + 8 and so on. The bits above it
// are undefined.
template <int kBits>
struct Codes {
  static constexpr int kPerHalf = 16 / kBits, kHalves = kLaneDims / 8 / kPerHalf;
  uint32_t halves[kHalves][8];

  template <typename Encode>
  __device__ void fill(const Values& values, Encode encode) {
#pragma unroll
    for (int i = 0; i < 8 * kHalves; ++i)
      halves[i / 8][i % 8] = encode(values + i / 8 * 8 * kPerHalf + i % 8);
  }

  template <typename Tile>
  __device__ void store(uint8_t* tile, int side, int token, int dim) const {
    if (side == kKeys) {  // whose neighbouring dims share a word
      tile += Tile::code_at(kKeys, token, dim);
#pragma unroll
      for (int i = 0; i < 8 * kHalves; i += 2) {
        uint8_t& word = tile[Tile::code_at(kKeys, 0, i / 8 * 8 * kPerHalf + i % 8)];
        reinterpret_cast<uint32_t&>(word) =
            __byte_perm(halves[i / 8][i % 8], halves[i / 8][i % 8 + 1], 0x5410);
      }
    } else {
      tile += Tile::code_at(kValues, token, dim) - Tile::kCodeBytes;
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i) {
        uint8_t& half = tile[Tile::code_at(kValues, 0, i / 8 * 8 * kPerHalf + i % 8)];
        reinterpret_cast<uint16_t&>(half) = halves[i / 8][i % 8];
      }
    }
  }
};

// Each `encode` returns the scale and the shift.
template <int kHeadSize>
__device__ uint32_t encode(const Values& values, Codes<4>& codes) {
  constexpr int kLanes = kRotated / kLaneDims;
  constexpr float kRounding = 0x1p23f;  // adding it leaves the nearest integer in the low bits
  float low = values[0], high = values[0], total = 0;
#pragma unroll
  for (const float value : values) low = fminf(low, value), high = fmaxf(high, value), total += value;
  const float mean = sum_of_lanes<kLanes>(total) / kRotated;
  float shift = -max_of_lanes<kLanes>(-low), scale = (max_of_lanes<kLanes>(high) - shift) * (1.f / 15);
  const auto rounder = [&] {
    const float slope = scale > 0 ? approximate_reciprocal(15 * scale) : 0, offset = -shift * slope;
    return [=](float value) { return fmaf(__saturatef(fmaf(value, slope, offset)), 15, kRounding); };
  };
#pragma unroll 1
  for (int fit = 0; fit < kFits; ++fit) {  // by least squares, which clips the tails a little
    const auto rounded = rounder();
    float sum = 0, squares = 0, products = 0;
#pragma unroll
    for (const float value : values) {
      const float code = rounded(value) - kRounding;
      sum += code, squares = fmaf(code, code, squares), products = fmaf(code, value, products);
    }
    sum = sum_of_lanes<kLanes>(sum);
    const float centre = sum / kRotated, spread = fmaxf(sum_of_lanes<kLanes>(squares) - sum * centre, 0.5f);
    scale = (sum_of_lanes<kLanes>(products) - sum * mean) * approximate_reciprocal(spread);
    shift = mean - scale * centre;
  }
  const uint32_t both = pack_pair(DType::kBFloat16, scale, shift);
  scale = unpack_pair(DType::kBFloat16, both).x, shift = unpack_pair(DType::kBFloat16, both).y;
  codes.fill(values, [rounded = rounder()](const float* first) {
    uint32_t half = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) half += __float_as_uint(rounded(first[8 * i])) << 4 * i;
    return half;
  });
  return both;
}

template <int kHeadSize>
__device__ uint32_t encode(Values& values, Codes<8>& codes) {
  const auto larger = [](float a, float b) {  // or NaN, if either is
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  };
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = larger(amax, fabsf(value));
  amax = across_lanes<kHeadSize / kLaneDims>(amax, larger);
  const float scale = isfinite(amax) ? up_to_bf16(fmaxf(amax / Fp8E4M3::kLargest, 0x1p-126f)) : NAN;
  const float lift = scale < kTinyScale ? kLift : 1, divisor = scale * lift,
              reciprocal = reciprocal_of(divisor);
  codes.fill(values, [=](const float* first) {
    return Fp8E4M3::encode_pair(quotient(first[0] * lift, divisor, reciprocal),
                                quotient(first[8] * lift, divisor, reciprocal));
  });
  return __float_as_uint(scale) >> 16;
}

// A sequence of `count` tokens touches at most count / kTileTokens + 2 tiles, so packed sequence i gets the
// blocks from here on.
__host__ __device__ constexpr int64_t first_block(int64_t first_token, int sequence) {
  return first_token / kTileTokens + 2 * int64_t(sequence);
}

// The tokens that a block's sequence is given, and which of their tiles the block takes.
struct Work {
  int sequence, row, first, count, tile;

  __device__ Work(const Cache& cache, const Append& args, int block) {
    if (!args.bounds.data) {
      row = sequence = block / args.tiles, tile = block % args.tiles, first = 0, count = args.tokens;
      return;
    }
    if (block < args.sequences && !load(cache, args, block)) cache.errors[kLengthOutsideCache] = 1;
    int found = 0;
    for (int end = args.sequences; end - found > 1;) {
      const int middle = (found + end) / 2;
      (first_block(args.bounds[middle], middle) <= block ? found : end) = middle;
    }
    tile = load(cache, args, found) ? block - first_block(first, found) : -1;
  }

 private:
  __device__ bool load(const Cache& cache, const Append& args, int index) {
    const int64_t begin = args.bounds[index], end = args.bounds[index + 1];
    const int64_t wanted = args.rows.data ? args.rows[index] : index;
    sequence = index, row = wanted, first = begin, count = end - begin;
    return 0 <= begin && begin <= end && end <= args.tokens && 0 <= wanted && wanted < cache.batch;
  }
};

template <typename Tile>
__global__ void __launch_bounds__(kThreads<Tile>) append_kernel(Cache cache, Append args) {
  constexpr int kLanes = Tile::kDims / kLaneDims;  // of a key or a value
  __shared__ uint4 staged[Tile::kBytes / sizeof(uint4)];
  launch_dependent_grid();
  wait_for_previous_grid();
  const int head = blockIdx.x % cache.heads;
  const Work work(cache, args, blockIdx.x / cache.heads);
  if (work.tile < 0 || work.count == 0) return;
  const int start = checked_length(cache, work.sequence, work.count);
  if (start < 0) return;
  const int end = start + work.count, begin = max(start, end - args.window);
  const int64_t corner = (int64_t(begin) / kTileTokens + work.tile) * kTileTokens;
  if (corner >= end) return;

  const int side = threadIdx.x / (kTileTokens * kLanes), token = threadIdx.x / kLanes % kTileTokens;
  const int dim = threadIdx.x % kLanes * kLaneDims, position = corner + token;
  const bool is_given = position >= begin && position < end;
  const bool is_whole = corner >= begin && corner + kTileTokens <= end;
  const Strided given = side == kKeys ? args.keys : args.values;
  // An idle lane repeats a neighbour, since the shuffles need it.
  const int64_t source = work.first + min(max(position, begin), end - 1) - start;
  const int64_t at =
      work.sequence * given.sequence_stride + head * given.head_stride + source * given.token_stride + dim;
  const int64_t page = page_of(cache, work.row, corner);
  Values values;
  load_values(static_cast<const uint8_t*>(given.data) + at * size_of(args.dtype), args.dtype, values);
  if (!check_page(cache, page)) return;

  auto& recent = RecentTokens<Tile>::of(cache, work.row, head);
  if (work.tile == 0 && threadIdx.x == 0) recent.extend(begin, end - begin);
  if (!__any_sync(kWholeWarp, is_given)) return;
  if (Tile::kBits == 4) rotate(values);
  const bool is_recent = is_given && position >= end - kRecentTokens;
  if (is_recent) {
    Codes<16> whole;
    whole.fill(values, [](const float* value) { return __bfloat16_as_ushort(__float2bfloat16(*value)); });
    whole.store<typename Tile::Recent>(recent.tile_of(position), side, token, dim);
  }

  Codes<Tile::kBits> codes;
  const uint32_t scale = encode<Tile::kDims>(values, codes);
  if (is_recent && dim == 0)
    recent.tags[side][position % kRecentTokens] = Tile::tag_of(scale, codes.halves[0][0], codes.halves[0][1]);
  const auto store = [&](uint8_t* tile) {
    constexpr int kGroupDims = Tile::kDims / Tile::kGroups;
    codes.template store<Tile>(tile, side, token, dim);
    if (dim % kGroupDims == 0)
      reinterpret_cast<uint32_t&>(tile[Tile::scale_at(side, dim / kGroupDims, token)]) = scale;
  };
  uint8_t* const tile = Tile::find(cache, page, head, corner);
  if (!is_whole) {
    if (is_given) store(tile);
    return;
  }
  store(reinterpret_cast<uint8_t*>(staged));
  __syncthreads();
  for (int i = threadIdx.x; i < Tile::kBytes / int(sizeof(uint4)); i += kThreads<Tile>)
    reinterpret_cast<uint4*>(tile)[i] = staged[i];
}

}  // namespace

void append(const Cache& cache, Append args, Stream stream) {
  args.tiles = ceil_div(int64_t(min(args.tokens, args.window)) + kTileTokens - 1, kTileTokens);
  const int64_t tiles =
      args.bounds.data ? first_block(args.tokens, args.sequences) : int64_t(args.sequences) * args.tiles;
  with_tile(cache, [&]<typename Tile>(Tile) {
    launch_early(append_kernel<Tile>, {tiles * cache.heads, kThreads<Tile>}, stream, cache, args);
  });
}

}  // namespace narrowcast
