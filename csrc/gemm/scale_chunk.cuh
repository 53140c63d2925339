// How the group scales of narrow weights reach shared memory on Hopper. Their rows are too short for the TMA,
// so a producer warp copies a chunk at a time: four words of each of a consumer's 64 channels. A stage holds
// a chunk only if it is the first to need it, and consumers keep it in registers.
#pragma once

#include "common/ptx/wgmma.cuh"
#include "gemm/gemm.h"

namespace narrowcast {

constexpr int kScaleChunkWords = 4, kScaleChunkBytes = kScaleChunkWords * sizeof(float);

// Whether the stage that starts at `column` of K needs another chunk than the stage before it.
__device__ inline bool starts_scale_chunk(int column, const ScaleLayout& layout) {
  return (column / kScaleChunkWords & ((1 << layout.log_columns) - 1)) == 0;
}

// Starts the copies of one consumer's chunk.
__device__ inline void load_scale_chunk(const Gemm& gemm, int group, int first_n, int column,
                                        uint32_t chunk) {
  const ScaleLayout& layout = gemm.scale_layout;
  const int first = (column >> layout.log_columns) & -kScaleChunkWords;
  const auto row = [&](int i) { return gemm.scales_of(group, min(first_n + i, gemm.n - 1)); };
  if (layout.row_stride > 0 &&
      (layout.row_stride * sizeof(float) | uintptr_t(gemm.scales)) % kScaleChunkBytes == 0) {
#pragma unroll
    for (int i = 0; i < wgmma::kRows; i += kWarpSize)
      copy_16_bytes<128>(chunk + (i + lane_id()) * kScaleChunkBytes, row(i + lane_id()) + first);
    return;
  }
  // Past the end of a row the codes meet zero tokens, and the row's last word is repeated.
  const int word = min(first + lane_id() % kScaleChunkWords, (gemm.k - 1) >> layout.log_columns);
#pragma unroll 1
  for (int i = lane_id(); i < wgmma::kRows * kScaleChunkWords; i += kWarpSize) {
    copy_4_bytes(chunk + i * sizeof(float), row(i / kScaleChunkWords) + word);
  }
}

// The same for NVFP4. Its rows end in a global scale, so few are aligned, and it needs a chunk every other
// stage. This copies words too, but finds only the first one's address in full.
__device__ inline void load_nvfp4_scale_chunk(const Gemm& gemm, int group, int first_n, int column,
                                              uint32_t chunk) {
  constexpr int kRowsAtOnce = kWarpSize / kScaleChunkWords;
  const int log_columns = gemm.scale_layout.log_columns, n = first_n + lane_id() / kScaleChunkWords;
  const int word = ((column >> log_columns) & -kScaleChunkWords) + lane_id() % kScaleChunkWords;
  const float* source = gemm.scales_of(group, n) + min(word, (gemm.k - 1) >> log_columns);
  const int pitch = gemm.activation.row_of(kRowsAtOnce) * gemm.scale_layout.row_stride;
#pragma unroll
  for (int i = 0; i < wgmma::kRows; i += kRowsAtOnce, source += pitch) {
    if (i < gemm.n - n) copy_4_bytes(chunk + i * kScaleChunkBytes + lane_id() * sizeof(float), source);
  }
}

}  // namespace narrowcast
