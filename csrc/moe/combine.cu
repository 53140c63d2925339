// Adds up each token's expert outputs under its routing weights, in fp32 and in slot order, so the result is
// the same from run to run. A thread owns eight columns of a token, or one if eight do not divide the width.
// Bound by memory.
#include "common/dtype.cuh"
#include "common/launch_early.cuh"
#include "common/ptx/memory.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // slots whose loads are in flight

template <DType kDType, int kColumns>
__global__ void __launch_bounds__(kThreads) combine_kernel(CombineArgs args, Divisor threads_per_token) {
  const auto [token, thread] = threads_per_token.divide(global_thread());
  const int64_t first_slot = token * args.top_k;
  launch_dependent_grid();
  // The experts' weights have pushed the routing out of L2.
  if (token < args.tokens && thread == 0) {
    prefetch_to_l2(static_cast<const char*>(args.row_of_slot.data) +
                   (first_slot << (2 + args.row_of_slot.wide)));
    prefetch_to_l2(static_cast<const char*>(args.weights) + first_slot * size_of(args.weights_dtype));
  }
  wait_for_previous_grid();
  if (token >= args.tokens) return;
  const auto offset = [&, column = thread * kColumns](int64_t row) {
    return (row * args.width + column) * size_of(kDType);
  };

  float sums[kColumns] = {};
  for (int first = 0; first < args.top_k; first += kBatch) {
    int64_t given[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t slot = first_slot + min(first + i, args.top_k - 1);
      given[i] = args.row_of_slot[slot], weights[i] = load_value(args.weights, args.weights_dtype, slot);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = args.unsorted_experts ? uint64_t(given[i]) < args.unsorted_experts : given[i] >= 0;
      const bool adds = exists && first + i < args.top_k;
      // Loading some row regardless lets the loads of several slots overlap.
      const int64_t row = !adds ? 0 : args.unsorted_experts ? first_slot + first + i : given[i];
      const char* source = static_cast<const char*>(args.rows) + offset(row);
      float values[kColumns];
      if constexpr (kColumns == 1) {
        values[0] = load_value(source, kDType, 0);
      } else {
        load_values(source, kDType, values);
      }
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[j] = adds ? fmaf(weights[i], values[j], sums[j]) : sums[j];
    }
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
  launch_early(kKernels[int(args.dtype)],
               {ceil_div(args.tokens * threads_per_token.value, kThreads), kThreads}, stream, args,
               threads_per_token);
}

}  // namespace

void combine(const CombineArgs& args, Stream stream) {
  args.width % 8 == 0 && is_aligned(args.rows, 16) ? launch_combine<8>(args, stream)
                                                   : launch_combine<1>(args, stream);
}

}  // namespace narrowcast
