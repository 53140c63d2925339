// Puts a GEMM's input into its weight's activation order: output[r][j] = input[r][perm[group of r][j]].
//
// A block copies one row into shared memory, where scattered reads are cheap, and meanwhile loads its
// indexes. A thread then gathers eight values at a time. Many rows are bound by memory. A few are bound by
// latency, so several blocks share each, and the GEMM that follows may start at once.
#include <algorithm>

#include "common/group_sizes.cuh"
#include "common/ptx/grid.cuh"
#include "common/ptx/memory.cuh"
#include "moe/moe.h"

namespace narrowcast {
namespace {

constexpr int kMaxThreads = 512, kFewRows = 64;
// For a few rows. A block of the Hopper GEMM leaves an SM the registers for one such block, and no more.
constexpr int kFewThreads = 128, kFewBlocks = 128;

// A row in no group takes the last one's order. The GEMM ignores it, and reports bad ids.
__device__ int group_of(const PermuteColumnsArgs& args, int row) {
  if (!args.routing.data) return 0;
  if (args.top_k) return min(uint64_t(args.routing[row]), uint64_t(args.groups - 1));
  const GroupSizes sizes{args.routing, args.groups, args.m, args.errors};
  for (GroupWindow window(sizes); window.advance();) {
    if (const uint32_t later = __ballot_sync(kWholeWarp, row < window.end_row))
      return window.group - lane_id() + __ffs(later) - 1;
  }
  return args.groups - 1;
}

__global__ void __launch_bounds__(kMaxThreads, 4) permute_columns_kernel(PermuteColumnsArgs args) {
  extern __shared__ __align__(16) uint16_t values[];
  launch_dependent_grid();
  const int row = blockIdx.x, vectors = args.k / 8;
  const auto* input = static_cast<const uint4*>(args.input) + int64_t(row / max(args.top_k, 1)) * vectors;
  for (int i = threadIdx.x; i < vectors; i += blockDim.x)
    copy_16_bytes<128>(shared_address(values + 8 * i), input + i);
  commit_copies();

  const auto* perm = reinterpret_cast<const uint4*>(args.perm + int64_t(group_of(args, row)) * args.k);
  const auto indexes = [&](int i, int half) { return i < vectors ? __ldg(perm + 2 * i + half) : uint4{}; };
  const auto pair = [&](uint32_t low, uint32_t high) {
    return values[min(low, args.k - 1)] | uint32_t(values[min(high, args.k - 1)]) << 16;
  };
  int i = blockIdx.y * blockDim.x + threadIdx.x;
  uint4 first = indexes(i, 0), second = indexes(i, 1);
  const int stride = gridDim.y * blockDim.x;
#pragma unroll 1
  for (int later = i + stride; gridDim.y > 1 && later < vectors; later += stride)
    prefetch_to_l2(perm + 2 * later);
  wait_for_copies<0>();
  __syncthreads();
  for (auto* output = static_cast<uint4*>(args.output) + int64_t(row) * vectors; i < vectors;) {
    const uint4 a = first, b = second;
    const int next = i + stride;
    first = indexes(next, 0), second = indexes(next, 1);
    output[i] = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
    i = next;
  }
}

}  // namespace

void permute_columns(const PermuteColumnsArgs& args, Stream stream) {
  const int vectors = args.k / 8, bytes = 2 * args.k;
  const bool few = args.m <= kFewRows;
  const int threads = few ? kFewThreads : std::min(round_up(ceil_div(vectors, 4), kWarpSize), kMaxThreads);
  const int blocks_in_row = few ? std::min(ceil_div(vectors, threads), kFewBlocks / args.m) : 1;
  check(cudaFuncSetAttribute(permute_columns_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             2 * kMaxPermutedColumns));
  // An SM changes its split of L1 and shared memory only when idle, which would hold up the GEMM's blocks.
  check(cudaFuncSetAttribute(permute_columns_kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared));
  launch(permute_columns_kernel, {args.m, threads, bytes, 1, blocks_in_row}, stream, args);
}

}  // namespace narrowcast
