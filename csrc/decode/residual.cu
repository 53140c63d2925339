// Adds a result to the residual, for more tokens than gemv.cu takes. A block takes a row. Unlike PyTorch's
// kernel it starts early, and lets the next one do so.
#include <algorithm>

#include "common/dtype.cuh"
#include "common/launch_early.cuh"
#include "common/ptx/memory.cuh"
#include "decode/block_sum.cuh"
#include "decode/decode.h"

namespace narrowcast {

__global__ void add_residual_kernel(const AddResidual args) {
  launch_dependent_grid();
  const Residual& residual = args.residual;
  const int64_t first = int64_t(blockIdx.x) * args.width;
  // The weights of the GEMM before have pushed it out of L2.
  if (threadIdx.x == 0) prefetch_to_l2(static_cast<const uint16_t*>(residual.values) + first, 2 * args.width);
  wait_for_previous_grid();
  const float factor = residual.scale * (residual.gate ? sigmoid(residual.gate[blockIdx.x]) : 1);
  for (int column = threadIdx.x * 8; column < args.width; column += blockDim.x * 8) {
    const int64_t at = first + column;
    float sums[8], results[8];
    load_values(static_cast<const uint16_t*>(residual.values) + at, args.dtype, sums);
    load_values(static_cast<const uint16_t*>(args.result) + at, args.dtype, results);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(results[i], factor, sums[i]);
    store_values(static_cast<uint16_t*>(args.output) + at, args.dtype, sums);
  }
}

void add_residual(const AddResidual& args, Stream stream) {
  const int threads = std::min(round_up(args.width / 8, kWarpSize), 512);
  launch_early(add_residual_kernel, {args.rows, threads}, stream, args);
}

}  // namespace narrowcast
