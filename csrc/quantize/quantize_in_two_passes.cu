// Quantizes under any grouping: blocks, the whole tensor, groups of any length. One kernel finds the scales
// and a second the codes, each with a thread to a chunk. Bound by reading the values twice.
#include "quantize/chunk.cuh"

namespace narrowcast {
namespace {

constexpr int kThreads = 256;

template <typename Format>
__device__ Chunk<Format> own_chunk(const Quantization& args, const GroupLayout& layout,
                                   Divisor chunks_per_row) {
  const auto [row, chunk] = chunks_per_row.divide(global_thread());
  return {args, layout, row, chunk * kChunkValues, layout.columns};
}

// Calls function(part, index of the scale) for each group that the chunk touches. `part` is zero outside it.
template <bool kChunksStraddle, typename Format, typename Function>
__device__ void for_each_group(const Chunk<Format>& chunk, const GroupLayout& layout, Function function) {
  const Divisor& length = layout.group_columns;
  for (int first = 0, end = chunk.count; first < chunk.count; first = end) {
    Chunk<Format> part = chunk;
    if constexpr (kChunksStraddle) {
      end = min(first + length.value - length.divide(chunk.column + first).remainder, int64_t(chunk.count));
      part.first = first;
      part.count = end;
#pragma unroll
      for (int i = 0; i < kChunkValues; ++i) part.values[i] = i >= first && i < end ? chunk.values[i] : 0;
    }
    function(part, layout.scale_index(chunk.row, chunk.column + first));
  }
}

// An atomic maximum of a scale's bits. Scales grow with the amax and, read as integers, NaN is above them
// all.
template <typename Bits>
__device__ void atomic_max(Bits* scale, unsigned wanted) {
  Bits seen = __ldcg(scale);
  if (wanted <= seen) return;  // reading first avoids nearly all the atomics of a large group
  const unsigned peers = __match_any_sync(__activemask(), uintptr_t(scale));
  const Bits highest = __reduce_max_sync(peers, wanted);
  if (lane_id() != __ffs(peers) - 1) return;
  if constexpr (sizeof(Bits) == 4) {
    atomicMax(scale, highest);
  } else {  // there is no atomicMax of 16 bits
    while (seen < highest) {
      const Bits found = atomicCAS(scale, seen, highest);
      seen = found == seen ? highest : found;
    }
  }
}

template <typename Format, bool kChunksStraddle>
__global__ void __launch_bounds__(kThreads)
    scales_kernel(Quantization args, GroupLayout layout, Divisor chunks_per_row) {
  const auto chunk = own_chunk<Format>(args, layout, chunks_per_row);
  for_each_group<kChunksStraddle>(chunk, layout, [&](const Chunk<Format>& part, int64_t index) {
    const unsigned bits = __float_as_uint(scale_for<Format>(args, part.amax()));
    if (has_bf16_scales<Format>(args)) {
      atomic_max(static_cast<uint16_t*>(args.scales) + index, bits >> 16);
    } else {
      atomic_max(static_cast<uint32_t*>(args.scales) + index, bits);
    }
  });
}

template <typename Format, bool kChunksStraddle>
__global__ void __launch_bounds__(kThreads)
    codes_kernel(Quantization args, GroupLayout layout, Divisor chunks_per_row) {
  const auto chunk = own_chunk<Format>(args, layout, chunks_per_row);
  typename Chunk<Format>::Codes codes;
  for_each_group<kChunksStraddle>(chunk, layout, [&](Chunk<Format>& part, int64_t index) {
    part.encode(args, layout, load_scale<Format>(args, index), Range::kMayClip, codes);
  });
  chunk.store(args, layout, codes);
}

using Kernel = void (*)(Quantization, GroupLayout, Divisor);

void launch_pass(Kernel straddling, Kernel aligned, const GroupLayout& layout, const Quantization& args,
                 Stream stream) {
  const Divisor chunks_per_row(ceil_div(layout.columns, kChunkValues));
  launch(layout.groups_hold_runs_of(kChunkValues) ? aligned : straddling,
         {ceil_div(layout.rows * chunks_per_row.value, kThreads), kThreads}, stream, args, layout,
         chunks_per_row);
}

}  // namespace

void find_float_scales(const std::string& format, const Grouping& grouping, const Quantization& args,
                       Stream stream) {
  with_float_format(format, [&]<typename Format>(Format) {
    const GroupLayout layout(grouping, Format::kBits);
    check(cudaMemsetAsync(args.scales, 0, layout.scale_count() * size_of(args.scales_dtype),
                          cudaStream_t(stream)));
    launch_pass(scales_kernel<Format, true>, scales_kernel<Format, false>, layout, args, stream);
  });
}

void quantize_under_scales(const std::string& format, const Grouping& grouping, const Quantization& args,
                           Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    launch_pass(codes_kernel<Format, true>, codes_kernel<Format, false>, GroupLayout(grouping, Format::kBits),
                args, stream);
  });
}

}  // namespace narrowcast
