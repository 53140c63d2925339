// Two passes over the matrix, both bound by memory: one finds the largest magnitude of each row and of each
// group's columns, and one rounds. The codes equal the quantizer's.
//
// A block takes 128 columns of a chunk, and a thread a square of 8 x 8 values. It can read its square either
// way, so nothing is transposed through shared memory. A warp's squares lie 4 down and 8 across, which makes
// every write a whole sector.
#include "common/divide.cuh"
#include "common/dtype.cuh"
#include "common/formats.cuh"
#include "common/launch.cuh"
#include "fp8_cast/fp8_cast.h"

namespace narrowcast {
namespace {

constexpr int kSide = 8, kTileColumns = 128, kThreads = kChunkRows + kTileColumns;

struct Square {
  RowChunk chunk;
  int chunk_index, tile_column;
  int row, column;                   // in the tile
  uint32_t pairs[kSide][kSide / 2];  // zero outside the chunk

  __device__ explicit Square(const Cast& job) {
    const int tiles_across = ceil_div(job.columns, kTileColumns), warp = threadIdx.x / kWarpSize;
    chunk_index = blockIdx.x / tiles_across, tile_column = blockIdx.x % tiles_across * kTileColumns;
    chunk = job.chunks[chunk_index];
    row = (warp / 2 * 4 + lane_id() / 8) * kSide, column = (warp % 2 * 8 + lane_id() % 8) * kSide;
#pragma unroll
    for (int r = 0; r < kSide; ++r) {
      const auto* source = static_cast<const uint16_t*>(job.values) + index_of(job, r);
      const uint4 read = holds(job, r) ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
      pairs[r][0] = read.x, pairs[r][1] = read.y, pairs[r][2] = read.z, pairs[r][3] = read.w;
    }
  }

  __device__ bool is_inside(const Cast& job) const { return tile_column + column < job.columns; }
  __device__ bool holds(const Cast& job, int r) const { return is_inside(job) && row + r < chunk.rows; }

  __device__ int64_t index_of(const Cast& job, int r) const {
    return int64_t(chunk.first_row + row + r) * job.columns + tile_column + column;
  }
};

// The tile's columns and then its rows are its lines, and each thread looks after one.
struct Line {
  uint32_t* peak = nullptr;  // null if the line is not wanted
  float* scale = nullptr;    // null if another block writes it

  __device__ Line(const Cast& job, const Square& square) {
    const int column = square.tile_column + threadIdx.x, row = int(threadIdx.x) - kTileColumns;
    if (row < 0 && column < job.columns) {
      const int64_t index = int64_t(square.chunk.group) * job.columns + column;
      peak = job.peaks + index;
      if (square.chunk.number == 0) scale = job.column_scales + index;
    } else if (row >= 0 && row < square.chunk.rows && job.row_codes) {
      const int index = square.chunk.first_row + row;
      peak = job.peaks + int64_t(job.groups) * job.columns + index;
      if (square.tile_column == 0) scale = job.row_scales + index;
    }
  }
};

// Magnitudes are compared as integers, two at a time. That suits both dtypes, and a NaN is the largest.
__global__ void __launch_bounds__(kThreads) find_peaks_kernel(const __grid_constant__ Cast job) {
  __shared__ uint32_t of_lines[kThreads];
  const Square square(job);
  if (square.chunk.rows == 0) return;
  of_lines[threadIdx.x] = 0;
  __syncthreads();

  uint32_t of_columns[kSide / 2] = {}, of_rows[kSide / 2] = {};
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    uint32_t of_row = 0;
#pragma unroll
    for (int c = 0; c < kSide / 2; ++c) {
      const uint32_t magnitudes = square.pairs[r][c] & 0x7fff7fff;
      of_columns[c] = __vmaxu2(of_columns[c], magnitudes), of_row = __vmaxu2(of_row, magnitudes);
    }
    of_rows[r / 2] |= max(of_row >> 16, of_row & 0xffff) << r % 2 * 16;
  }
  // Over the lanes from distance `nearest` to `farthest`, of which the first then reports.
  const auto report = [&](uint32_t (&peaks)[kSide / 2], int nearest, int farthest, int first_line) {
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
#pragma unroll
      for (int distance = nearest; distance <= farthest; distance *= 2)
        peaks[i] = __vmaxu2(peaks[i], __shfl_xor_sync(kWholeWarp, peaks[i], distance));
      if (lane_id() & (2 * farthest - nearest)) continue;
      atomicMax(of_lines + first_line + 2 * i, peaks[i] & 0xffff);
      atomicMax(of_lines + first_line + 2 * i + 1, peaks[i] >> 16);
    }
  };
  report(of_columns, 8, 16, square.column);
  report(of_rows, 1, 4, kTileColumns + square.row);
  __syncthreads();
  if (const Line line(job, square); line.peak) atomicMax(line.peak, of_lines[threadIdx.x]);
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
__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ Cast job) {
  __shared__ Divider of_lines[kThreads];
  const Square square(job);
  if (square.chunk.group < 0) return;

  const Line line(job, square);
  const float peak = line.peak ? unpack_pair(kDType, *line.peak).x : 0;
  const float scale = isfinite(peak) ? fmaxf(peak / Fp8E4M3::kLargest, 0x1p-126f) : NAN;
  if (line.scale) *line.scale = scale;
  const float lift = scale < kTinyScale ? kLift : 1;
  of_lines[threadIdx.x] = {lift, scale * lift, reciprocal_of(scale * lift)};
  __syncthreads();
  if (!square.is_inside(job)) return;

  const auto value = [&](int r, int c) {
    const float2 pair = unpack_pair(kDType, square.pairs[r][c / 2]);
    return c % 2 ? pair.y : pair.x;
  };
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    if (!job.row_codes || !square.holds(job, r)) break;
    reinterpret_cast<uint2&>(job.row_codes[square.index_of(job, r)]) =
        of_lines[kTileColumns + square.row + r].encode([&](int c) { return value(r, c); });
  }

  if (job.even_rows && !square.holds(job, 0)) return;
  const int pitch = job.even_rows ? job.even_rows : kChunkRows;
  const int64_t matrix = job.even_rows ? square.chunk.group : square.chunk_index;
  uint8_t* const target = job.column_codes +
                          (matrix * job.columns + square.tile_column + square.column) * pitch +
                          (job.even_rows ? square.chunk.number * kChunkRows : 0) + square.row;
#pragma unroll
  for (int c = 0; c < kSide; ++c) {
    reinterpret_cast<uint2&>(target[int64_t(c) * pitch]) =
        of_lines[square.column + c].encode([&](int r) { return value(r, c); });
  }
}

}  // namespace

void cast(const Cast& job, Stream stream) {
  const Grid grid{int64_t(job.chunk_count) * ceil_div(job.columns, kTileColumns), kThreads};
  launch(find_peaks_kernel, grid, stream, job);
  launch(job.dtype == DType::kBFloat16 ? round_kernel<DType::kBFloat16> : round_kernel<DType::kFloat16>, grid,
         stream, job);
}

}  // namespace narrowcast
