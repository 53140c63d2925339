// Decode attention to unquantized pages. ops/attention/paged.py has its reference.
#pragma once

#include "common/attention/splits.h"
#include "decode/decode.h"

namespace narrowcast {

struct PagedAttention {
  Heads query, key, value;  // of the new token
  Rotary rotary;
  void *key_pages, *value_pages;  // [pages, tokens of a page, KV heads, head size]
  Integers block_table, lengths;  // which do not count the new token
  int64_t table_stride;
  float scale, softcap;  // zero for no cap
  int window;            // zero for none
  bool chunked;
  Splits splits;
};

void paged_attention(const PagedAttention&, Stream);

}  // namespace narrowcast
