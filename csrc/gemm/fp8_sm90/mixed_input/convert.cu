// The GEMM of narrow weights at a large M, where the mixed-input kernel would convert each weight again for
// every 256 tokens: a chunk of N is converted to E4M3 in memory, and multiplied from there.
//
// A kernel of its own converts the chunk's head, which the first tiles need. A fourth warpgroup in each block
// of the GEMM converts the rest, ahead of the tiles. op_builder compiles this file once for each format.
#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mainloop.cuh"
#include "gemm/fp8_sm90/mixed_input/convert_rows.cuh"
#include "gemm/fp8_sm90/mixed_input/mixed_input.h"

namespace narrowcast {
namespace {

constexpr int kHeadWarps = 4, kHeadThreads = kHeadWarps * kWarpSize;
constexpr int kCountedRows = 8;  // that share a counter; N is a multiple of it

// Channels `first` to `first + n` of every group, in the kernels' numbering: gate, up, gate, up. Its rows are
// numbered across the groups, in the order in which tiles need them.
template <typename Format>
struct Chunk {
  static constexpr int kWarpgroups = 1, kRegisters = 88;

  Gemm source;
  int first, n, steps;
  int head_rows, claimed_rows;
  uint8_t* codes;  // [rows, steps x 128]
  float* scales;   // [rows]
  uint16_t* bias;  // [rows]
  int* next_row;   // that no warp has claimed
  int* converted;  // [rows / kCountedRows]

  NC_ANYWHERE int rows() const { return source.groups * n; }

  // The GEMM of the converted weights.
  Gemm gemm() const {
    Gemm gemm = source;
    gemm.n = n, gemm.k = steps * kStep;
    gemm.codes = codes, gemm.scales = scales, gemm.bias = source.bias ? bias : nullptr;
    gemm.scale_layout = {.group_stride = n, .row_stride = 1};
    gemm.activation.up_offset = source.gated();
    gemm.starts_early = true;
    return gemm;
  }

  // Whether the row's group has tokens.
  __device__ bool is_needed(int row) const {
    return !source.group_sizes.data || source.group_sizes[row / n] > 0;
  }

  template <bool kInHead>
  __device__ __forceinline__ void convert(int row, int count) const {
    const int group = row / n, channel = first + row % n;
    convert_rows<Format, kInHead>(source, group, channel, count, codes + int64_t(row) * steps * kStep,
                                  scales + row);
    if (source.bias && lane_id() < count) bias[row + lane_id()] = *source.bias_of(group, channel + lane_id());
  }

  // Warps claim rows as they go, so no block waits for another that has yet to start. A warp makes its next
  // claim before it converts the last, and prefetches those rows while it publishes these.
  __device__ __forceinline__ void convert_rest() const {
    int row = 0;
    bool has_rows = false;
    do {
      int next = elect_one() ? add(next_row, claimed_rows) : 0;
      if (has_rows) convert<false>(row, claimed_rows);
      next = __reduce_max_sync(kWholeWarp, next);
      const bool needs_next = next < rows() && is_needed(next);
      if (needs_next) prefetch(next);
      __syncwarp();
      if (has_rows && lane_id() == 0) add_and_release(converted + row / kCountedRows, claimed_rows);
      row = next, has_rows = needs_next;
    } while (row < rows());
  }

  // A whole warp waits, until the TMA may read `count` rows from the tile's first on.
  __device__ void wait_for(const Tile& tile, int count) const {
    const int row = tile.group * n + min(tile.first_n + min(lane_id() * kCountedRows, count - 1), n - 1);
    const auto is_late = [&] {
      return row >= head_rows && acquire(converted + row / kCountedRows) < kCountedRows;
    };
    while (__any_sync(kWholeWarp, is_late())) continue;
    __syncwarp();
    fence_global_for_tma();
  }

 private:
  // Four warps to an SM cannot hide DRAM's latency.
  __device__ void prefetch(int first_row) const {
    const int group = first_row / n;
#pragma unroll 1
    for (int i = 0; i < claimed_rows; ++i) {
      const int channel = first + first_row + i - group * n, word = 16 * lane_id();
      if (word < source.scale_layout.row_stride) prefetch_to_l2(source.scales_of(group, channel) + word);
      if (elect_one()) prefetch_to_l2(codes_of<Format>(source, group, channel), source.k / 8 * Format::kBits);
    }
  }

  // Unlike atomicAdd's, its result is not waited for until it is used.
  __device__ static int add(int* counter, int count) {
    asm volatile("atom.relaxed.gpu.global.add.s32 %0, [%1], %0;" : "+r"(count) : "l"(counter) : "memory");
    return count;
  }

  __device__ static void add_and_release(int* counter, int count) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
  }

  __device__ static int acquire(const int* counter) {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
  }

  __device__ static void fence_global_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
};

template <typename Format>
__global__ void __launch_bounds__(kHeadThreads) head_kernel(const __grid_constant__ Chunk<Format> chunk) {
  wait_for_previous_grid();
  launch_dependent_grid();  // only now, since the GEMM reads the group sizes before it waits
  if (global_thread() == 0) *chunk.next_row = chunk.head_rows;
  for (int i = global_thread(); i < chunk.rows() / kCountedRows; i += gridDim.x * blockDim.x)
    chunk.converted[i] = 0;
  if (const int row = global_thread() / kWarpSize; chunk.is_needed(row)) chunk.template convert<true>(row, 1);
}

// It leaves registers to the warpgroup that converts. A block of four warpgroups starts with 128 a thread,
// and ptxas takes no wgmma that needs more.
template <bool kGated>
struct ChunkConsumer : FastConsumer<Mainloop<128>, AnyDType<kGated>> {
  static constexpr int kRegisters = 184, kProducerRegisters = 56;
  using FastConsumer<Mainloop<128>, AnyDType<kGated>>::FastConsumer;
};

template <typename Format>
void multiply(const Chunk<Format>& chunk, const Fp8Tiling& tiling, Stream stream) {
  const Gemm& source = chunk.source;
  const auto launch = source.gated() ? launch_gemm<ChunkConsumer<true>, Chunk<Format>>
                                     : launch_gemm<ChunkConsumer<false>, Chunk<Format>>;
  launch(chunk.gemm(), tiling,
         {.columns = {chunk.first >> source.gated(), source.output_n()}, .weights = chunk}, stream);
}

}  // namespace

template <typename Format>
void convert_and_multiply(const Gemm& gemm, const Chunking& chunking, uint8_t* buffer, Stream stream) {
  if constexpr (Format::kBits >= 8) {
    throw std::invalid_argument("only formats of fewer than 8 bits are converted to E4M3");
  } else {
    const int steps = ceil_div(gemm.k, kStep);
    const int64_t most_rows = int64_t(gemm.groups) * chunking.chunk_n;
    auto* const scales = reinterpret_cast<float*>(buffer + most_rows * steps * kStep);
    auto* const bias = reinterpret_cast<uint16_t*>(scales + most_rows);
    auto* const counters = reinterpret_cast<int*>(bias + most_rows);
    for (int first = 0; first < gemm.n; first += chunking.chunk_n) {
      const int n = std::min(chunking.chunk_n, gemm.n - first);
      const int head_rows = std::min(chunking.head_rows, gemm.groups * n);
      const Chunk<Format> chunk{gemm,   first,  n,    steps,    head_rows,   chunking.claimed_rows,
                                buffer, scales, bias, counters, counters + 1};
      launch(head_kernel<Format>,
             {.blocks = head_rows / kHeadWarps, .threads = kHeadThreads, .starts_early = true}, stream,
             chunk);
      multiply(chunk, chunking.tiling, stream);
    }
  }
}

template void convert_and_multiply<NC_FORMAT>(const Gemm&, const Chunking&, uint8_t* buffer, Stream);

}  // namespace narrowcast
