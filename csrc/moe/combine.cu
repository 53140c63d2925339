// Adds up each token's expert outputs under its routing weights, in fp32 and in slot order, so the result is
// the same from run to run. A thread owns eight columns of a token, or one if eight do not divide the width.
// Bound by memory.
#include "common/dtype.cuh"
#include "common/launch.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

template <DType kDType, int kColumns>
__global__ void __launch_bounds__(kThreads) combine_kernel(CombineArgs args, Divisor threads_per_token) {
  const auto [token, thread] = threads_per_token.divide(global_thread());
  if (token >= args.tokens) return;
  const auto offset = [&, column = thread * kColumns](int64_t row) {
    return (row * args.width + column) * size_of(kDType);
  };

  float sums[kColumns] = {};
#pragma unroll 4
  for (int choice = 0; choice < args.top_k; ++choice) {
    const int64_t slot = token * args.top_k + choice;
    const int64_t given = args.row_of_slot[slot];
    const int row = !args.unsorted_experts ? given : uint64_t(given) < args.unsorted_experts ? slot : -1;
    const float weight = load_value(args.weights, args.weights_dtype, slot);
    // Loading some row regardless lets the loads of several slots overlap.
    const char* source =
        static_cast<const char*>(args.rows) + offset(args.unsorted_experts ? slot : max(row, 0));
    float values[kColumns];
    if constexpr (kColumns == 1) {
      values[0] = load_value(source, kDType, 0);
    } else {
      load_values(source, kDType, values);
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sums[i] = row < 0 ? sums[i] : fmaf(weight, values[i], sums[i]);
  }
  char* target = static_cast<char*>(args.output) + offset(token);
  if constexpr (kColumns == 1) {
    store_value(target, kDType, 0, sums[0]);
  } else {
    store_values(target, kDType, sums);
  }
}

template <int kColumns>
void launch_combine(const CombineArgs& args, Stream stream) {
  constexpr void (*kKernels[])(CombineArgs, Divisor) = {combine_kernel<DType::kBFloat16, kColumns>,
                                                        combine_kernel<DType::kFloat16, kColumns>,
                                                        combine_kernel<DType::kFloat32, kColumns>};
  const Divisor threads_per_token(args.width / kColumns);
  launch(kKernels[int(args.dtype)], {ceil_div(args.tokens * threads_per_token.value, kThreads), kThreads},
         stream, args, threads_per_token);
}

}  // namespace

void combine(const CombineArgs& args, Stream stream) {
  args.width % 8 == 0 && is_aligned(args.rows, 16) ? launch_combine<8>(args, stream)
                                                   : launch_combine<1>(args, stream);
}

}  // namespace narrowcast
