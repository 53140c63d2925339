#pragma once

#include "common/types.h"

namespace narrowcast {

constexpr int kTileTokens = 16, kPageTokens = 64, kRecentTokens = 32;

// Every token is packed. The last kRecentTokens are read from a copy in bf16, since attention weighs them
// most.
struct Cache {
  uint8_t* pool;         // [pages, heads, tiles of a page]
  uint8_t* recent;       // [batch, heads] of RecentTokens
  Integers block_table;  // [batch, sequence_pages]
  Integers lengths;      // [batch]
  int bits, head_size, heads, batch, sequence_pages, pages;
  FaultFlags faults;
};

// [batch, heads, tokens, head size]
struct Strided {
  const void* data;
  int64_t of_sequence, of_head, of_token, of_dim;
};

// After each sequence's length. One that has no room is left as it was.
void append(const Cache&, Strided keys, Strided values, DType, int tokens, Stream);

// `output` is [2, batch, heads, tokens, head size], and zero past each length.
void dequantize(const Cache&, void* output, DType, int first, int tokens, Stream);

struct Mask {
  const bool* data;
  int64_t of_sequence, of_token;
  int tokens;  // past which none is visible; -1 for no mask
};

struct Attention {
  const void* query;  // [batch, heads, head size]
  const void* sinks;  // [heads], or null
  float*
      parts;  // [batch, heads, splits]: the weighted values, the top score in octaves, and the weights' total
  void* output;
  DType dtype, sinks_dtype;
  Mask visible;
  int heads, splits, window;
  float scale;
};

void attend(const Cache&, const Attention&, Stream);
void merge_splits(const Cache&, const Attention&, Stream);

// FBGEMM's layout: a row is an fp16 scale and shift for each group, unless those lie apart, and then its
// codes.
struct RowCache {
  const uint8_t* rows[2];    // keys and values: [sequences or 1, tokens, heads]
  const uint32_t* apart[2];  // null, or a scale and a shift for each row
  void* outputs[2];          // bf16, shaped as the rows
  Integers lengths;          // [batch]
  Integers block_table;      // [batch, sequence_pages], or without data
  int bits, head_size, groups, heads, batch, tokens, sequence_pages, page_tokens;
  FaultFlags faults;
};

// Zero past each length: to the end of its sequence, or with a block table to the end of its page.
void dequantize_rows(const RowCache&, Stream);

}  // namespace narrowcast
