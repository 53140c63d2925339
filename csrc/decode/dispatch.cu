// Norms a batch of tokens, and copies each to the rows of its slots, sorted by expert. Bound by latency.
//
// A block takes a token. The slots are so few that a warp finds the row of one by counting all that go before
// it, so no block waits for another. One more block counts the slots of each expert.
#include "common/launch_early.cuh"
#include "decode/norm.cuh"

namespace narrowcast {
namespace {

constexpr int kMinThreads = 256;

__device__ void count_groups(const Dispatch& args, int slots) {
  __shared__ int sizes[kMaxExperts];
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) sizes[expert] = 0;
  __syncthreads();
  wait_for_previous_grid();
#pragma unroll 2
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    if (const int expert = args.ids[slot]; expert < args.experts) atomicAdd(&sizes[expert], 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x)
    args.group_sizes[expert] = sizes[expert];
}

// -1 for another rank's expert.
__device__ int row_of(const Dispatch& args, int slot, int slots) {
  constexpr int kBatch = 16;  // loads in flight
  const int expert = args.ids[slot];
  int before = 0;
#pragma unroll 1
  for (int first = lane_id(); first < slots; first += kBatch * kWarpSize) {
    int others[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int other = first + i * kWarpSize;
      others[i] =
          other < slots ? args.ids[other] - (other < slot) : INT32_MAX;  // an equal one counts if earlier
    }
#pragma unroll
    for (int other : others) before += other < expert;
  }
  before = __reduce_add_sync(kWholeWarp, before);
  return expert < args.experts ? before : -1;
}

__global__ void __launch_bounds__(kMaxRowThreads) dispatch_kernel(const __grid_constant__ Dispatch args) {
  extern __shared__ int rows[];  // of this token's slots
  const RmsNorm& tokens = args.tokens;
  const int slots = tokens.rows * args.top_k;
  launch_dependent_grid();
  if (blockIdx.x == tokens.rows) return count_groups(args, slots);
  NormedRow token(tokens);
  wait_for_previous_grid();
  token.load();
  for (int choice = threadIdx.x / kWarpSize; choice < args.top_k; choice += blockDim.x / kWarpSize) {
    const int slot = blockIdx.x * args.top_k + choice, row = row_of(args, slot, slots);
    if (lane_id() == 0) args.row_of_slot[slot] = rows[choice] = row;
  }
  token.for_each_piece([&](int i, uint4 piece) {
#pragma unroll 4
    for (int choice = 0; choice < args.top_k; ++choice)
      if (rows[choice] >= 0) static_cast<uint4*>(tokens.output)[rows[choice] * token.pieces() + i] = piece;
  });
}

}  // namespace

void dispatch(const Dispatch& args, Stream stream) {
  const int threads = std::max(threads_for_row(args.tokens.width), kMinThreads);
  const int shared_bytes = round_up(args.top_k, 4) * sizeof(int);  // the rows are read four at a time
  launch_early(dispatch_kernel, {args.tokens.rows + 1, threads, shared_bytes}, stream, args);
}

}  // namespace narrowcast
