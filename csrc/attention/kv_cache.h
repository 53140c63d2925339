// The paged, quantized KV cache: append, dequantize and decode attention.
#pragma once

#include "common/attention/splits.h"

namespace narrowcast {

constexpr int kRecentTokens = 32;

// Every token is packed. The last kRecentTokens are read from a copy in bf16, since attention weighs them
// most.
struct Cache {
  uint8_t* pool;         // [pages, heads, tiles of a page]
  uint8_t* recent;       // [batch, heads] of RecentTokens
  Integers block_table;  // [batch, sequence_pages]
  Integers lengths;      // [batch]
  int bits, head_size, heads, batch, sequence_pages, pages;
  ErrorFlags errors;
};

// [sequences, heads, tokens, head size], in which each key or value is contiguous and starts on 16 bytes.
struct Strided {
  const void* data;
  int64_t sequence_stride, head_stride, token_stride;
};

struct Append {
  Strided keys, values;
  DType dtype;
  Integers bounds;  // [sequences + 1] if the sequences are packed along the tokens, or null
  Integers rows;    // [sequences]: each packed one's row of the block table, or null for the first rows
  int sequences, tokens;
  int window;  // the last tokens of each sequence that are stored
  int tiles;   // that an unpacked sequence may touch, which `append` works out
};

// Appends after each sequence's length. A sequence without room is left as it was.
void append(const Cache&, Append, Stream);

// `output` is [2, batch, heads, tokens, head size], and zero past each length.
void dequantize(const Cache&, void* output, DType, int first, int tokens, Stream);

struct Mask {
  const bool* data;
  int64_t sequence_stride, token_stride;
  int tokens;  // past which none is visible; -1 for no mask
};

struct Attention {
  const void* query;  // [batch, heads, head size], in the output's type
  Mask visible;
  int window;
  float scale;
  Splits splits;
};

void attend(const Cache&, const Attention&, Stream);

}  // namespace narrowcast
