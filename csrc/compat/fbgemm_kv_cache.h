// Dequantizing a KV cache in FBGEMM's layout, for narrowcast.compat.
#pragma once

#include "common/types.h"

namespace narrowcast {

// FBGEMM's layout: a row is an fp16 scale and shift for each group, unless those are in `qparams`, and then
// its codes.
struct RowCache {
  const uint8_t* rows[2];      // keys and values: [sequences or 1, tokens, heads]
  const uint32_t* qparams[2];  // null, or a scale and a shift for each row
  void* outputs[2];            // bf16, shaped as the rows
  Integers lengths;            // [batch]
  Integers block_table;        // [batch, sequence_pages], or without data
  int bits, head_size, groups, heads, batch, tokens, sequence_pages, page_tokens;
  ErrorFlags errors;
};

// The output is zero past each length: to the end of its sequence, or with a block table to the end of its
// page.
void dequantize_rows(const RowCache&, Stream);

}  // namespace narrowcast
