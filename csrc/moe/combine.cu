// Adds up each token's expert outputs under its routing weights, in fp32 and in slot order, so the result is
// the same from run to run. A thread owns eight columns of a token, or one if eight do not divide the width.
// A warp stays within one token. Bound by memory, or for a few tokens by two rounds of loads.
#include "common/dtype.cuh"
#include "common/launch_early.cuh"
#include "common/ptx/memory.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // slots whose loads are in flight

template <typename T>
struct Single {
  T at[1];
};

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads) combine_kernel(CombineArgs args, Divisor warps_per_token) {
  using Own = std::conditional_t<kColumns == 1, Single<T>, Vector<T, kColumns>>;
  const auto [token, warp] = warps_per_token.divide(global_thread() / kWarpSize);
  const int piece = warp * kWarpSize + lane_id(), pieces = args.width / kColumns;
  const int64_t first_slot = token * args.top_k;
  const Own* residual = static_cast<const Own*>(args.residual) + token * pieces + piece;
  const bool adds = args.residual && token < args.tokens && piece < pieces;
  launch_dependent_grid();
  // The experts' weights have pushed these out of L2.
  if (adds) prefetch_to_l2(residual);
  if (token < args.tokens && piece == 0) {
    prefetch_to_l2(static_cast<const char*>(args.row_of_slot.data) +
                   (first_slot << (2 + args.row_of_slot.wide)));
    prefetch_to_l2(static_cast<const char*>(args.weights) + first_slot * size_of(args.weights_dtype));
  }
  wait_for_previous_grid();
  if (token >= args.tokens) return;
  const Own* rows = static_cast<const Own*>(args.rows) + min(piece, pieces - 1);

  const Own addend = adds ? *residual : Own{};
  float sums[kColumns] = {};
#pragma unroll 1
  for (int first = 0; first < args.top_k; first += kBatch) {
    // A lane reads one slot's routing for the warp.
    const int choice = first + lane_id() % kBatch;
    const int64_t slot = first_slot + min(choice, args.top_k - 1), given = args.row_of_slot[slot];
    const float given_weight = load_value(args.weights, args.weights_dtype, slot);
    const bool exists = args.unsorted_experts ? uint64_t(given) < args.unsorted_experts : given >= 0;
    const int own_row = !exists || choice >= args.top_k ? -1 : args.unsorted_experts ? slot : given;
    Own loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = __shfl_sync(kWholeWarp, own_row, i);
      if (row >= 0) loaded[i] = rows[row * pieces];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kWholeWarp, own_row < 0 ? 0 : given_weight, i);
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[j] = fmaf(weight, float(loaded[i].at[j]), sums[j]);
    }
  }
  Own result;
#pragma unroll
  for (int j = 0; j < kColumns; ++j)
    result.at[j] = T(adds ? fmaf(sums[j], args.scale, float(addend.at[j])) : sums[j]);
  if (piece < pieces) static_cast<Own*>(args.output)[token * pieces + piece] = result;
}

template <int kColumns>
void launch_combine(const CombineArgs& args, Stream stream) {
  const Divisor warps_per_token(ceil_div(args.width / kColumns, kWarpSize));
  const Grid grid{ceil_div(args.tokens * warps_per_token.value, kThreads / kWarpSize), kThreads};
  with_dtype(args.dtype, [&]<typename T>(T) {
    launch_early(combine_kernel<T, kColumns>, grid, stream, args, warps_per_token);
  });
}

}  // namespace

void combine(const CombineArgs& args, Stream stream) {
  args.width % 8 == 0 && is_aligned(args.rows, 16) ? launch_combine<8>(args, stream)
                                                   : launch_combine<1>(args, stream);
}

}  // namespace narrowcast
