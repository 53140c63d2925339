// The casts of FP8 training, which needs each tensor quantized along both of its axes.
#pragma once

#include "common/types.h"

namespace narrowcast {

constexpr int kChunkRows = 128;

// Up to kChunkRows rows of one group.
struct alignas(16) RowChunk {
  int group;  // -1 for a spare chunk
  int first_row, rows;
  int number;  // in its group
};

// Every group gets at least one chunk, so that an idle expert's weight gradient is written, as zeros.
// `firsts` is [groups + 1], and `max_chunks` is rows / kChunkRows + groups.
void cut_into_chunks(Integers sizes, int groups, int rows, ErrorFlags, int32_t* firsts, RowChunk* chunks,
                     int max_chunks, Stream);

// Quantizes a matrix to E4M3 twice: with a scale for each row, and transposed, with one for each column of a
// group.
struct CastArgs {
  const void* values;  // [rows, columns], 16-byte aligned
  const RowChunk* chunks;
  uint32_t* amaxes;    // zeros: [groups, columns], then [rows]
  uint8_t* row_codes;  // [rows, columns], or null for the transposed form alone
  float* row_scales;
  uint8_t* column_codes;  // [chunks, columns, kChunkRows], or [groups, columns, even_rows]
  float* column_scales;   // [groups, columns]
  DType dtype;            // bf16 or fp16
  int chunk_count, groups;
  int columns;    // a multiple of 8
  int even_rows;  // of every group, a multiple of 8; or zero
};

void cast(const CastArgs&, Stream);

}  // namespace narrowcast
