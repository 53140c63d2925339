// How the group scales of narrow weights reach shared memory on Hopper. Their rows are too short for the TMA,
// so a producer warp copies a chunk at a time: four words of each of a consumer's 64 channels. A stage holds
// a chunk only if it is the first to need it, and consumers keep it in registers.
#pragma once

#include "common/formats.cuh"
#include "common/ptx/wgmma.cuh"
#include "gemm/gemm.h"

namespace narrowcast {

constexpr int kScaleChunkWords = 4, kScaleChunkBytes = kScaleChunkWords * sizeof(float);

// Whether the stage that starts at `column` of K needs another chunk than the stage before it.
__device__ inline bool starts_scale_chunk(int column, const ScaleLayout& layout) {
  return (column / kScaleChunkWords & ((1 << layout.log_columns) - 1)) == 0;
}

// Whether a chunk can be one copy. A step's scales must not reach into the zero points, which may read as
// NaN.
__device__ inline bool has_aligned_chunks(const Gemm& gemm) {
  const ScaleLayout& layout = gemm.scale_layout;
  return layout.row_stride > 0 &&
         ((layout.row_stride | 2 * layout.zeros_at) * sizeof(float) | uintptr_t(gemm.scales)) %
                 kScaleChunkBytes ==
             0;
}

// Starts the copies of one consumer's chunk. A warp that loads for several consumers must unroll the copies
// of single words, or their addresses take it longer than a step does. Others lack the registers.
template <bool kUnrolls = false>
__device__ void load_scale_chunk(const Gemm& gemm, int group, int first_n, int column, uint32_t chunk) {
  const ScaleLayout& layout = gemm.scale_layout;
  const int first = (column >> layout.log_columns) & -kScaleChunkWords;
  const auto row = [&](int i) { return gemm.scales_of(group, min(first_n + i, gemm.n - 1)); };
  if (has_aligned_chunks(gemm)) {
#pragma unroll
    for (int i = 0; i < wgmma::kRows; i += kWarpSize)
      copy_16_bytes<128>(chunk + (i + lane_id()) * kScaleChunkBytes, row(i + lane_id()) + first);
    return;
  }
  // Past the end of a row the codes meet zero tokens, and the row's last word is repeated.
  const int word = min(first + lane_id() % kScaleChunkWords, (gemm.k - 1) >> layout.log_columns);
  constexpr int kWords = wgmma::kRows * kScaleChunkWords;
#pragma unroll(kUnrolls ? kWords / kWarpSize : 1)
  for (int i = lane_id(); i < kWords; i += kWarpSize)
    copy_4_bytes(chunk + i * sizeof(float), row(i / kScaleChunkWords) + word);
}

// Where in its chunk load_zeros_chunk puts the word with the zero point of `column`.
__device__ inline int offset_in_zeros_chunk(int column, const ScaleLayout& layout) {
  return layout.zeros_word(column) * sizeof(float) % kScaleChunkBytes;
}

// A chunk of CompactInt4's scales needs one word of zero points, which arrives in a chunk of its own.
__device__ inline void load_zeros_chunk(const Gemm& gemm, int group, int first_n, int column,
                                        uint32_t chunk) {
  const int offset = offset_in_zeros_chunk(column, gemm.scale_layout);
#pragma unroll
  for (int i = 0; i < wgmma::kRows; i += kWarpSize) {
    const float* word = gemm.scales_of(group, min(first_n + i + lane_id(), gemm.n - 1)) +
                        gemm.scale_layout.zeros_word(column);
    const uint32_t target = chunk + (i + lane_id()) * kScaleChunkBytes;
    has_aligned_chunks(gemm) ? copy_16_bytes<128>(target, word - offset / sizeof(float))
                             : copy_4_bytes(target + offset, word);
  }
}

// NVFP4's rows end in a global scale, so few are aligned. Copies of single words would go through L1, which
// a full pipeline leaves too small. So a chunk arrives within the two aligned pieces that hold it.
constexpr int kNvfp4ChunkBytes = 2 * kScaleChunkBytes;

__device__ inline int offset_in_nvfp4_chunk(const Gemm& gemm, int group, int n) {
  return uintptr_t(gemm.scales_of(group, n)) % kScaleChunkBytes;
}

// What lies past a row's scales becomes zero, and the rows past N are left as they were.
__device__ inline void load_nvfp4_scale_chunk(const Gemm& gemm, int group, int first_n, int column,
                                              uint32_t chunk) {
  constexpr int kRowsAtOnce = kWarpSize / 2;  // rows so far apart are aligned alike
  const int n = first_n + lane_id() / 2, row_stride = gemm.scale_layout.row_stride;
  const int first_byte = (column / Nvfp4::kGroup & -kScaleChunkBytes) + lane_id() % 2 * kScaleChunkBytes -
                         offset_in_nvfp4_chunk(gemm, group, n);
  const int bytes = min(max(gemm.k / Nvfp4::kGroup - first_byte, 0), kScaleChunkBytes);
  // Even a copy of no bytes needs an address within the tensor.
  const int piece = bytes ? first_byte : -offset_in_nvfp4_chunk(gemm, group, n);
  const float* source = gemm.scales_of(group, n) + (piece >> 2);
  const int pitch = gemm.activation.row_of(kRowsAtOnce) * row_stride;
  const float* end = gemm.scales + gemm.scale_layout.row_offset(gemm.groups, 0);
  uint32_t target = chunk + lane_id() * kScaleChunkBytes;
#pragma unroll
  for (int i = 0;; i += kRowsAtOnce, source += pitch, target += kRowsAtOnce * kNvfp4ChunkBytes) {
    if (i == wgmma::kRows || i >= gemm.n - n) return;
    if (source + kScaleChunkWords > end) break;
    copy_up_to_16_bytes(target, source, bytes);
  }
  // The tensor ends within this piece.
#pragma unroll 1
  for (int word = 0; word < kScaleChunkWords; ++word) {
    const int rest = min(max(bytes - 4 * word, 0), 4);
    copy_up_to_4_bytes(target + 4 * word, source + (rest ? word : 0), rest);
  }
}

}  // namespace narrowcast
