// The norm of each head of the queries and the keys, and the rotary embedding. A team of lanes takes a head.
// A lane has two quads of it, which in the part that turns are half of that part apart.
#include <bit>

#include "common/launch_early.cuh"
#include "decode/decode.h"
#include "decode/quad.cuh"

namespace narrowcast {

constexpr int kRopeThreads = 128;

template <DType kDType, DType kTableDType>
__global__ void rope_kernel(const __grid_constant__ Rope args) {
  launch_dependent_grid();
  const int log_team = 32 - __clz(args.size / 8 - 1), member = threadIdx.x & ((1 << log_team) - 1);
  const int head = (blockIdx.y * kRopeThreads + threadIdx.x) >> log_team,
            heads = args.query.count + args.key.count;
  const bool is_query = head < args.query.count, exists = head < heads && member * 8 < args.size;
  const bool turns = member * 8 < args.rotated;
  const int columns[2] = {turns ? member * 4 : member * 8,
                          turns ? member * 4 + args.rotated / 2 : member * 8 + 4};
  const Heads& source = is_query ? args.query : args.key;
  const int64_t token = blockIdx.x, row = token * args.table_width;
  const int64_t first =
      token * source.token_stride + (head - !is_query * args.query.count) * source.head_stride;
  Quad values[2] = {}, weights[2] = {}, cos[2], sin[2];
  for (int i = 0; i < 2 && exists && source.norm.weight; ++i)
    weights[i] = load_quad(source.norm.weight, kDType, columns[i]);

  wait_for_previous_grid();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto look_up = [&](const void* table) -> Quad {
      if (!args.interleaved)
        return load_quad(table, kTableDType, row + columns[columns[i] < args.table_width ? i : 0]);
      const float2 pair = load_pair(table, kTableDType, row / 2 + columns[i] / 4);
      return {pair.x, pair.x, pair.y, pair.y};
    };
    if (exists) values[i] = load_quad(source.values, kDType, first + columns[i]);
    if (turns) cos[i] = look_up(args.cos), sin[i] = look_up(args.sin);
  }
  float squares = dot(values[0], values[0]) + dot(values[1], values[1]);
  for (int i = 0; i < log_team; ++i) squares += __shfl_xor_sync(kWholeWarp, squares, 1 << i);
  if (!exists) return;
  if (source.norm.weight) {
    const float factor = rsqrtf(__fdividef(squares, args.size) + source.norm.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i / 4].at[i % 4] *= factor * (weights[i / 4].at[i % 4] + source.norm.offset);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Quad result = values[i];
#pragma unroll
    for (int j = 0; j < 4 && turns; ++j) {
      const float partner = args.interleaved ? values[i].at[j ^ 1] : values[i ^ 1].at[j];
      const bool is_second = args.interleaved ? j % 2 : i;
      result.at[j] = result.at[j] * cos[i].at[j] + (is_second ? partner : -partner) * sin[i].at[j];
    }
    store_quad(args.output, kDType, (token * heads + head) * args.size + columns[i], result);
  }
}

template <DType kDType>
auto rope_kernel_for(DType table) {
  return table == kDType ? rope_kernel<kDType, kDType> : rope_kernel<kDType, DType::kFloat32>;
}

void rope(const Rope& args, Stream stream) {
  const int threads = (args.query.count + args.key.count) * std::bit_ceil(args.size / 8u);
  const auto kernel = args.dtype == DType::kBFloat16 ? rope_kernel_for<DType::kBFloat16>(args.table_dtype)
                                                     : rope_kernel_for<DType::kFloat16>(args.table_dtype);
  launch_early(kernel,
               {.blocks = args.tokens, .threads = kRopeThreads, .rows = ceil_div(threads, kRopeThreads)},
               stream, args);
}

}  // namespace narrowcast
