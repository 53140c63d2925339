// How a weight's scales are laid out.
#pragma once

#include "common/types.h"

namespace narrowcast {

// Where the scale of a weight is, in 4-byte words. A stride of zero shares scales.
struct ScaleLayout {
  int64_t group_stride;
  int row_stride;
  int log_rows, log_columns;  // of the block that shares a word, which is at least 32 wide
  int half_columns;           // if a word holds two bf16 scales, the columns that each covers; otherwise zero

  NC_ANYWHERE int64_t row_offset(int group, int row) const {
    return group * group_stride + int64_t(row >> log_rows) * row_stride;
  }
};

}  // namespace narrowcast
