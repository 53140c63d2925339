// Quantizes a matrix to E4M3 by rows and, transposed, by each group's columns. The codes equal the
// quantizer's. It makes two passes, both bound by memory: one finds the amax of each row and of each group's
// columns, and one writes the codes.
//
// A block takes 128 columns of a chunk, and a thread a square of 8 x 8 values. It can read its square either
// way, so nothing is transposed through shared memory. A warp's squares lie 4 down and 8 across, which makes
// every write a whole sector.
#include "common/divide.cuh"
#include "common/dtype.cuh"
#include "common/formats.cuh"
#include "common/launch.cuh"
#include "fp8_cast_sm90/fp8_cast.h"

namespace narrowcast {
namespace {

constexpr int kSide = 8, kTileColumns = 128, kThreads = kChunkRows + kTileColumns;

struct Square {
  RowChunk chunk;
  int chunk_index, tile_column;
  int row, column;                   // in the tile
  uint32_t pairs[kSide][kSide / 2];  // zero outside the chunk

  __device__ explicit Square(const CastArgs& args) {
    const int tiles_across = ceil_div(args.columns, kTileColumns), warp = threadIdx.x / kWarpSize;
    chunk_index = blockIdx.x / tiles_across, tile_column = blockIdx.x % tiles_across * kTileColumns;
    chunk = args.chunks[chunk_index];
    row = (warp / 2 * 4 + lane_id() / 8) * kSide, column = (warp % 2 * 8 + lane_id() % 8) * kSide;
#pragma unroll
    for (int r = 0; r < kSide; ++r) {
      const auto* source = static_cast<const uint16_t*>(args.values) + index_of(args, r);
      const uint4 read = holds(args, r) ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
      pairs[r][0] = read.x, pairs[r][1] = read.y, pairs[r][2] = read.z, pairs[r][3] = read.w;
    }
  }

  __device__ bool is_inside(const CastArgs& args) const { return tile_column + column < args.columns; }
  __device__ bool holds(const CastArgs& args, int r) const { return is_inside(args) && row + r < chunk.rows; }

  __device__ int64_t index_of(const CastArgs& args, int r) const {
    return int64_t(chunk.first_row + row + r) * args.columns + tile_column + column;
  }
};

// A column or a row of the tile. Each thread computes the scale of one: the columns first, then the rows.
struct Line {
  uint32_t* amax = nullptr;  // null if the line is not wanted
  float* scale = nullptr;    // null if another block writes it

  __device__ Line(const CastArgs& args, const Square& square) {
    const int column = square.tile_column + threadIdx.x, row = int(threadIdx.x) - kTileColumns;
    if (row < 0 && column < args.columns) {
      const int64_t index = int64_t(square.chunk.group) * args.columns + column;
      amax = args.amaxes + index;
      if (square.chunk.number == 0) scale = args.column_scales + index;
    } else if (row >= 0 && row < square.chunk.rows && args.row_codes) {
      const int index = square.chunk.first_row + row;
      amax = args.amaxes + int64_t(args.groups) * args.columns + index;
      if (square.tile_column == 0) scale = args.row_scales + index;
    }
  }
};

// Magnitudes are compared as integers, two at a time. That suits both dtypes, and a NaN is the largest.
__global__ void __launch_bounds__(kThreads) amax_kernel(const __grid_constant__ CastArgs args) {
  __shared__ uint32_t lines[kThreads];
  const Square square(args);
  if (square.chunk.rows == 0) return;
  lines[threadIdx.x] = 0;
  __syncthreads();

  uint32_t column_amax[kSide / 2] = {}, row_amaxes[kSide / 2] = {};
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    uint32_t row_amax = 0;
#pragma unroll
    for (int c = 0; c < kSide / 2; ++c) {
      const uint32_t magnitudes = square.pairs[r][c] & 0x7fff7fff;
      column_amax[c] = __vmaxu2(column_amax[c], magnitudes), row_amax = __vmaxu2(row_amax, magnitudes);
    }
    row_amaxes[r / 2] |= max(row_amax >> 16, row_amax & 0xffff) << r % 2 * 16;
  }
  // Reduces over the lanes from distance `nearest` to `farthest`. The first of them writes to shared memory.
  const auto reduce = [&](uint32_t (&amaxes)[kSide / 2], int nearest, int farthest, int first_line) {
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
#pragma unroll
      for (int distance = nearest; distance <= farthest; distance *= 2)
        amaxes[i] = __vmaxu2(amaxes[i], __shfl_xor_sync(kWholeWarp, amaxes[i], distance));
      if (lane_id() & (2 * farthest - nearest)) continue;
      atomicMax(lines + first_line + 2 * i, amaxes[i] & 0xffff);
      atomicMax(lines + first_line + 2 * i + 1, amaxes[i] >> 16);
    }
  };
  reduce(column_amax, 8, 16, square.column);
  reduce(row_amaxes, 1, 4, kTileColumns + square.row);
  __syncthreads();
  if (const Line line(args, square); line.amax) atomicMax(line.amax, lines[threadIdx.x]);
}

struct alignas(16) Divider {
  float lift, scale, reciprocal;

  // Eight codes, of value(0) to value(7).
  template <typename Value>
  __device__ uint2 encode(Value value) const {
    const auto pair = [&](int i) {
      return Fp8E4M3::encode_pair(quotient(value(i) * lift, scale, reciprocal),
                                  quotient(value(i + 1) * lift, scale, reciprocal));
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }
};

template <DType kDType>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const __grid_constant__ CastArgs args) {
  __shared__ Divider lines[kThreads];
  const Square square(args);
  if (square.chunk.group < 0) return;

  const Line line(args, square);
  const float amax = line.amax ? unpack_pair(kDType, *line.amax).x : 0;
  const float scale = isfinite(amax) ? fmaxf(amax / Fp8E4M3::kLargest, 0x1p-126f) : NAN;
  if (line.scale) *line.scale = scale;
  const float lift = scale < kTinyScale ? kLift : 1;
  lines[threadIdx.x] = {lift, scale * lift, reciprocal_of(scale * lift)};
  __syncthreads();
  if (!square.is_inside(args)) return;

  const auto value = [&](int r, int c) {
    const float2 pair = unpack_pair(kDType, square.pairs[r][c / 2]);
    return c % 2 ? pair.y : pair.x;
  };
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    if (!args.row_codes || !square.holds(args, r)) break;
    reinterpret_cast<uint2&>(args.row_codes[square.index_of(args, r)]) =
        lines[kTileColumns + square.row + r].encode([&](int c) { return value(r, c); });
  }

  if (args.even_rows && !square.holds(args, 0)) return;
  const int pitch = args.even_rows ? args.even_rows : kChunkRows;
  const int64_t matrix = args.even_rows ? square.chunk.group : square.chunk_index;
  uint8_t* const target = args.column_codes +
                          (matrix * args.columns + square.tile_column + square.column) * pitch +
                          (args.even_rows ? square.chunk.number * kChunkRows : 0) + square.row;
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    reinterpret_cast<uint2&>(target[int64_t(c) * pitch]) =
        lines[square.column + c].encode([&](int r) { return value(r, c); });
  }
}

}  // namespace

void cast(const CastArgs& args, Stream stream) {
  const Grid grid{int64_t(args.chunk_count) * ceil_div(args.columns, kTileColumns), kThreads};
  launch(amax_kernel, grid, stream, args);
  launch(
      args.dtype == DType::kBFloat16 ? quantize_kernel<DType::kBFloat16> : quantize_kernel<DType::kFloat16>,
      grid, stream, args);
}

}  // namespace narrowcast
