// Permutes the tokens: copies each, with its scales if it has any, to the rows of its slots. A thread reads
// one piece of a token and writes it top_k times. Bound by the writes.
#include "common/launch_early.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;

template <typename Piece>
__global__ void __launch_bounds__(kThreads) permute_kernel(PermuteArgs args, Divisor pieces) {
  const auto [token, piece] = pieces.divide(global_thread());
  wait_for_previous_grid();
  launch_dependent_grid();  // only now, since the GEMM that follows reads the group sizes at once
  if (token >= args.tokens) return;
  const Piece values = static_cast<const Piece*>(args.values)[global_thread()];
  const bool scaled = piece < args.scales_per_token;
  const float scale = scaled ? args.scales[token * args.scales_per_token + piece] : 0;
#pragma unroll 4
  for (int choice = 0; choice < args.top_k; ++choice) {
    const int64_t row = __ldca(args.row_of_slot + token * args.top_k + choice);
    if (row < 0) continue;
    static_cast<Piece*>(args.row_values)[row * pieces.value + piece] = values;
    if (scaled) args.row_scales[row * args.scales_per_token + piece] = scale;
  }
}

}  // namespace

void permute(const PermuteArgs& args, Stream stream) {
  const bool wide = args.token_bytes % 16 == 0 && is_aligned(args.values, 16);
  const Divisor pieces(wide ? args.token_bytes / 16 : args.token_bytes);
  launch_early(wide ? permute_kernel<uint4> : permute_kernel<uint8_t>,
               {ceil_div(args.tokens * pieces.value, kThreads), kThreads}, stream, args, pieces);
}

}  // namespace narrowcast
