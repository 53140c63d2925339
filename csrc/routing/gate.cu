// A gate outside any GEMM, and its gradient. A thread owns eight outputs of a row. Bound by memory.
#include "common/dtype.cuh"
#include "common/gate.cuh"
#include "common/launch.cuh"
#include "routing/routing.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128, kOutputs = 8;

template <bool kGradient, bool kInterleaved>
__global__ void __launch_bounds__(kThreads)
    gate_kernel(const __grid_constant__ Gating job, Divisor threads_per_row) {
  const auto [row, thread] = threads_per_row.divide(global_thread());
  if (row >= job.rows) return;
  const int size = size_of(job.dtype);
  const int64_t of_outputs = global_thread() * kOutputs * size;
  const int64_t first = (row * job.features + thread * kOutputs * (kInterleaved ? 2 : 1)) * size;
  const int64_t second = first + (kInterleaved ? kOutputs : job.gate.partner) * size;

  float both[2][kOutputs], outputs[kOutputs];
  load_values(static_cast<const char*>(job.both) + first, job.dtype, both[0]);
  load_values(static_cast<const char*>(job.both) + second, job.dtype, both[1]);
  if (kGradient) load_values(static_cast<const char*>(job.gradient) + of_outputs, job.dtype, outputs);
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    float& g = kInterleaved ? both[i / 4][2 * i % 8] : both[0][i];
    float& up = kInterleaved ? both[i / 4][2 * i % 8 + 1] : both[1][i];
    if (kGradient) {
      const float2 slopes = slopes_of_gate(job.gate, g, up);
      g = outputs[i] * slopes.x, up = outputs[i] * slopes.y;
    } else {
      outputs[i] = apply_gate(job.gate, g, up);
    }
  }
  char* const target = static_cast<char*>(job.output);
  if (!kGradient) return store_values(target + of_outputs, job.dtype, outputs);
  store_values(target + first, job.dtype, both[0]);
  store_values(target + second, job.dtype, both[1]);
}

}  // namespace

void run_gate(const Gating& job, Stream stream) {
  constexpr void (*kKernels[2][2])(Gating, Divisor) = {{gate_kernel<false, false>, gate_kernel<false, true>},
                                                       {gate_kernel<true, false>, gate_kernel<true, true>}};
  const Divisor threads_per_row(job.features / (2 * kOutputs));
  launch(kKernels[job.gradient != nullptr][job.gate.partner == 1],
         {ceil_div(job.rows * threads_per_row.value, kThreads), kThreads}, stream, job, threads_per_row);
}

}  // namespace narrowcast
