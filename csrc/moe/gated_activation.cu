// A gated activation outside any GEMM, and its gradient. A thread owns eight outputs of a row, whose gate and
// up values are either interleaved or half a row apart. Bound by memory.
#include "common/dtype.cuh"
#include "common/gated_activation.cuh"
#include "common/launch.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128, kOutputs = 8;

template <bool kGradient, bool kInterleaved>
__global__ void __launch_bounds__(kThreads)
    gated_activation_kernel(const __grid_constant__ ActivationArgs args, Divisor threads_per_row) {
  const auto [row, thread] = threads_per_row.divide(global_thread());
  if (row >= args.m) return;
  const int size = size_of(args.dtype);
  const int64_t output_offset = global_thread() * kOutputs * size;
  const int64_t first = (row * args.n + thread * kOutputs * (kInterleaved ? 2 : 1)) * size;
  const int64_t second = first + (kInterleaved ? kOutputs : args.activation.up_offset) * size;

  float gate_up[2][kOutputs], outputs[kOutputs];
  load_values(static_cast<const char*>(args.gate_up) + first, args.dtype, gate_up[0]);
  load_values(static_cast<const char*>(args.gate_up) + second, args.dtype, gate_up[1]);
  if (kGradient) load_values(static_cast<const char*>(args.gradient) + output_offset, args.dtype, outputs);
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    float& g = kInterleaved ? gate_up[i / 4][2 * i % 8] : gate_up[0][i];
    float& up = kInterleaved ? gate_up[i / 4][2 * i % 8 + 1] : gate_up[1][i];
    if (kGradient) {
      const float2 derivatives = activation_derivatives(args.activation, g, up);
      g = outputs[i] * derivatives.x, up = outputs[i] * derivatives.y;
    } else {
      outputs[i] = activate(args.activation, g, up);
    }
  }
  char* const target = static_cast<char*>(args.output);
  if (!kGradient) return store_values(target + output_offset, args.dtype, outputs);
  store_values(target + first, args.dtype, gate_up[0]);
  store_values(target + second, args.dtype, gate_up[1]);
}

}  // namespace

void gated_activation(const ActivationArgs& args, Stream stream) {
  constexpr void (*kKernels[2][2])(ActivationArgs, Divisor) = {
      {gated_activation_kernel<false, false>, gated_activation_kernel<false, true>},
      {gated_activation_kernel<true, false>, gated_activation_kernel<true, true>}};
  const Divisor threads_per_row(args.n / (2 * kOutputs));
  launch(kKernels[args.gradient != nullptr][args.activation.up_offset == 1],
         {ceil_div(args.m * threads_per_row.value, kThreads), kThreads}, stream, args, threads_per_row);
}

}  // namespace narrowcast
