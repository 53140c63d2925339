// Both kernels load mma.sync's operands straight from global memory, 8 values to a lane.
#pragma once

#include "common/dtype.cuh"
#include "common/ptx/mma.cuh"

namespace narrowcast {

constexpr int kWarpColumns = 64;  // 8 for each quad

using Eight = Vector<uint32_t, 4>;

// Outside the matrix, the values are zero.
__device__ inline Eight load_eight(const uint16_t* matrix, int64_t row, int64_t end_row, int column,
                                   int width) {
  return row < end_row && column < width ? *reinterpret_cast<const Eight*>(matrix + row * width + column)
                                         : Eight{};
}

// Column `i` of two rows, as the pair that an operand needs when the sum runs over rows.
__device__ inline uint32_t column_pair(const Eight& first, const Eight& second, int i) {
  return __byte_perm(first.at[i / 2], second.at[i / 2], i % 2 ? 0x7632 : 0x5410);
}

}  // namespace narrowcast
