// The gradients of `combine`. A warp takes a slot: it scales its token's gradient into the slot's row, and
// takes the dot product of that gradient and the row for the routing weight. Bound by memory.
#include "common/dtype.cuh"
#include "common/launch.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128, kColumns = 8;

template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    combine_gradients_kernel(const __grid_constant__ CombineGradientsArgs args) {
  const int64_t slot = global_thread() / kWarpSize;
  if (slot >= args.tokens * args.top_k) return;
  const int64_t row = args.row_of_slot[slot], token = int(slot) / args.top_k;
  const float weight = load_value(args.weights, args.weights_dtype, slot);

  float sum = 0;
#pragma unroll 2
  for (int column = lane_id() * kColumns; row >= 0 && column < args.width; column += kWarpSize * kColumns) {
    const auto offset = [&](int64_t index) { return (index * args.width + column) * size_of(kDType); };
    float gradient[kColumns], values[kColumns];
    load_values(static_cast<const char*>(args.grad_output) + offset(token), kDType, gradient);
    load_values(static_cast<const char*>(args.rows) + offset(row), kDType, values);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sum = fmaf(gradient[i], values[i], sum), gradient[i] *= weight;
    store_values(static_cast<char*>(args.grad_rows) + offset(row), kDType, gradient);
  }
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  if (lane_id() == 0) store_value(args.grad_weights, args.weights_dtype, slot, sum);
}

}  // namespace

void combine_gradients(const CombineGradientsArgs& args, Stream stream) {
  constexpr void (*kKernels[])(CombineGradientsArgs) = {combine_gradients_kernel<DType::kBFloat16>,
                                                        combine_gradients_kernel<DType::kFloat16>,
                                                        combine_gradients_kernel<DType::kFloat32>};
  const int64_t threads = int64_t(args.tokens) * args.top_k * kWarpSize;
  launch(kKernels[int(args.dtype)], {ceil_div(threads, kThreads), kThreads}, stream, args);
}

}  // namespace narrowcast
