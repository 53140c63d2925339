// RMSNorm as a kernel of its own, for more tokens than gemv.cu takes. A block takes a row, and reads it
// twice.
#include <algorithm>

#include "common/dtype.cuh"
#include "common/launch_early.cuh"
#include "common/ptx/memory.cuh"
#include "decode/decode.h"
#include "decode/warp_sum.cuh"

namespace narrowcast {

__global__ void rms_norm_kernel(const RmsNorm args) {
  launch_dependent_grid();
  if (threadIdx.x == 0 && blockIdx.x == 0) prefetch_to_l2(args.norm.weight, 2 * args.width);
  wait_for_previous_grid();
  const auto* input = static_cast<const uint16_t*>(args.input) + blockIdx.x * args.stride;
  auto* output = static_cast<uint16_t*>(args.output) + int64_t(blockIdx.x) * args.width;
  float values[8], weights[8], squares = 0;
  for (int column = threadIdx.x * 8; column < args.width; column += blockDim.x * 8) {
    load_values(input + column, args.dtype, values);
#pragma unroll
    for (float value : values) squares = fmaf(value, value, squares);
  }
  const float factor = rsqrtf(block_sum(squares) / args.width + args.norm.epsilon);
  for (int column = threadIdx.x * 8; column < args.width; column += blockDim.x * 8) {
    load_values(input + column, args.dtype, values);
    load_values(static_cast<const uint16_t*>(args.norm.weight) + column, args.dtype, weights);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= factor * (weights[i] + args.norm.offset);
    store_values(output + column, args.dtype, values);
  }
}

void rms_norm(const RmsNorm& args, Stream stream) {
  const int threads = std::min(round_up(args.width / 8, kWarpSize), 512);
  launch_early(rms_norm_kernel, {args.rows, threads}, stream, args);
}

}  // namespace narrowcast
