// RMSNorm as a kernel of its own, for more tokens than gemv.cu takes. A block takes a row.
#include "common/launch_early.cuh"
#include "decode/norm.cuh"

namespace narrowcast {

__global__ void __launch_bounds__(kMaxRowThreads) rms_norm_kernel(const __grid_constant__ RmsNorm args) {
  launch_dependent_grid();
  NormedRow row(args);
  uint4* output = static_cast<uint4*>(args.output) + int64_t(blockIdx.x) * row.pieces();
  wait_for_previous_grid();
  row.load();
  row.for_each_piece([&](int i, uint4 piece) { output[i] = piece; });
}

void rms_norm(const RmsNorm& args, Stream stream) {
  launch_early(rms_norm_kernel, {args.rows, threads_for_row(args.width)}, stream, args);
}

}  // namespace narrowcast
