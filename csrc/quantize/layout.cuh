// Where a value's code and scale are stored.
#pragma once

#include "common/formats.cuh"
#include "common/launch.cuh"
#include "quantize/quantize.h"

namespace narrowcast {

// The other formats' kernels are built for fp32 scales alone.
template <typename Format>
constexpr bool kMayHaveBf16Scales = Format::kBits < 8 && !kHasZeroPoint<Format> && !kHasGlobalScale<Format>;

struct GroupLayout {
  int64_t rows, columns, row_bytes, scales_per_row, scale_rows_per_matrix;
  Divisor matrix_rows, group_rows, group_columns;

  GroupLayout(const Grouping& grouping, int bits)
      : rows(grouping.rows),
        columns(grouping.columns),
        row_bytes(ceil_div(columns * bits, 8)),
        scales_per_row(ceil_div(columns, grouping.group_columns)),
        scale_rows_per_matrix(ceil_div(grouping.matrix_rows, grouping.group_rows)),
        matrix_rows(grouping.matrix_rows),
        group_rows(grouping.group_rows),
        group_columns(grouping.group_columns) {}

  int64_t scale_count() const { return rows / matrix_rows.value * scale_rows_per_matrix * scales_per_row; }

  // Whether every run of `count` values that starts at a multiple of it has one scale.
  bool groups_hold_runs_of(int count) const {
    return scales_per_row == 1 || group_columns.value % count == 0;
  }

  __device__ int64_t scale_index(int64_t row, int64_t column) const {
    if (group_rows.value > 1) {
      const auto [matrix, row_in_matrix] = matrix_rows.divide(row);
      row = matrix * scale_rows_per_matrix + group_rows.divide(row_in_matrix).quotient;
    }
    return scales_per_row == 1 ? row : row * scales_per_row + group_columns.divide(column).quotient;
  }
};

}  // namespace narrowcast
