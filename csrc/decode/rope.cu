// The norms and the rotary embedding of queries and keys, where attention.cu does not apply them itself.
#include <bit>

#include "common/launch_early.cuh"
#include "decode/rope.cuh"

namespace narrowcast {

constexpr int kRopeThreads = 128;

template <typename T, typename Table>
__global__ void rope_kernel(const __grid_constant__ Rope args) {
  launch_dependent_grid();
  const int log_team = 32 - __clz(args.size / 8 - 1), member = threadIdx.x & ((1 << log_team) - 1);
  const int head = (blockIdx.y * kRopeThreads + threadIdx.x) >> log_team,
            heads = args.query.count + args.key.count;
  const bool is_query = head < args.query.count;
  const int size = head < heads ? args.size : 0;
  T* const output = static_cast<T*>(args.output) + (int64_t(blockIdx.x) * heads + head) * args.size;
  wait_for_previous_grid();
  HeadLane<T> lane(Table{}, is_query ? args.query : args.key, args.rotary, args.rotary.size, blockIdx.x,
                   head - !is_query * args.query.count, size, member);
  lane.load_values();
  lane.finish(log_team, [&](int column, uint2 words) {
    if (column < size) reinterpret_cast<uint2&>(output[column]) = words;
  });
}

void rope(const Rope& args, Stream stream) {
  const int threads = (args.query.count + args.key.count) * std::bit_ceil(args.size / 8u);
  const Grid grid{.blocks = args.tokens, .threads = kRopeThreads, .rows = ceil_div(threads, kRopeThreads)};
  with_rope_types(args.dtype, args.rotary, [&]<typename T, typename Table>(T, Table) {
    launch_early(rope_kernel<T, Table>, grid, stream, args);
  });
}

}  // namespace narrowcast
