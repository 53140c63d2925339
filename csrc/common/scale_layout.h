// How a weight's scales are laid out.
#pragma once

#include "common/types.h"

namespace narrowcast {

// Where the scale of a weight is, in 4-byte words. A stride of zero shares scales.
struct ScaleLayout {
  int64_t group_stride;
  int row_stride;
  int log_rows, log_columns;  // of the block that shares a word, which is at least 32 wide
  int half_columns;  // if a word holds two 16-bit scales, the columns that each covers; otherwise zero
  // These two are for CompactInt4 alone.
  int is_fp16;   // whether the 16-bit scales are fp16, and not bf16
  int zeros_at;  // where in a row its zero points start, if it has any

  NC_ANYWHERE int64_t row_offset(int group, int row) const {
    return group * group_stride + int64_t(row >> log_rows) * row_stride;
  }

  // Whether correct_scale has anything to do.
  NC_ANYWHERE bool needs_correction() const { return is_fp16 | zeros_at; }

  // Which word of a row has the zero point of `column`.
  NC_ANYWHERE int zeros_word(int column) const { return zeros_at + (column >> (log_columns + 2)); }
};

}  // namespace narrowcast
