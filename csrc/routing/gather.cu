// Copies each token, with its scales if it has any, to the rows of its slots. A thread reads one piece of a
// token and writes it top_k times. Bound by the writes.
#include "common/launch.cuh"
#include "routing/routing.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

template <typename Piece>
__global__ void __launch_bounds__(kThreads) gather_kernel(Gathering job, Divisor pieces) {
  const auto [token, piece] = pieces.divide(global_thread());
  if (token >= job.tokens) return;
  const Piece values = static_cast<const Piece*>(job.values)[global_thread()];
  const bool scaled = piece < job.scales_per_token;
  const float scale = scaled ? job.scales[token * job.scales_per_token + piece] : 0;
#pragma unroll 4
  for (int choice = 0; choice < job.top_k; ++choice) {
    const int64_t row = __ldg(job.row_of_slot + token * job.top_k + choice);
    if (row < 0) continue;
    static_cast<Piece*>(job.row_values)[row * pieces.value + piece] = values;
    if (scaled) job.row_scales[row * job.scales_per_token + piece] = scale;
  }
}

}  // namespace

void gather(const Gathering& job, Stream stream) {
  const bool wide = job.token_bytes % 16 == 0 && is_aligned(job.values, 16);
  const Divisor pieces(wide ? job.token_bytes / 16 : job.token_bytes);
  launch(wide ? gather_kernel<uint4> : gather_kernel<uint8_t>,
         {ceil_div(job.tokens * pieces.value, kThreads), kThreads}, stream, job, pieces);
}

}  // namespace narrowcast
