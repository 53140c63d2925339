// One token of a Gated DeltaNet layer: the short convolution, and then the delta rule with its gated norm.
//
// A block of the delta rule takes one head's state into registers before it waits: a warp has 16 rows, and a
// lane four columns. The state's products with the key and with the query are added up in one exchange.
#include "common/launch_early.cuh"
#include "decode/delta_rule.cuh"

namespace narrowcast {

constexpr int kStateWarps = 8, kRowsInWarp = 16;

// A thread takes one channel of one token.
__global__ void conv_update_kernel(const ConvUpdate args) {
  launch_dependent_grid();
  const int token = blockIdx.y, channel = global_thread();
  const int width = channel < args.channels ? args.width : 0;
  const int64_t at = int64_t(token) * args.channels + channel;
  float window[kMaxConvWidth], weights[kMaxConvWidth], sum = 0;
#pragma unroll
  for (int i = 0; i < kMaxConvWidth; ++i) {
    if (i < width) weights[i] = load_value(args.weight, args.dtype, channel * width + i);
    if (i + 1 < width) window[i] = load_value(args.state, args.dtype, at * width + i + 1);
  }
  wait_for_previous_grid();
  if (!width) return;
  const float newest = load_value(args.input, args.dtype, token * args.stride + channel);
#pragma unroll
  for (int i = 0; i < kMaxConvWidth; ++i) {
    if (i >= width) break;
    const float value = i + 1 < width ? window[i] : newest;
    store_value(args.state, args.dtype, at * width + i, value);
    sum = fmaf(value, weights[i], sum);
  }
  store_value(args.output, args.dtype, at, sum * sigmoid(sum));
}

__global__ void __launch_bounds__(kStateWarps* kWarpSize, 2) delta_rule_kernel(const DeltaRule args) {
  __shared__ Quad by_key[kStateWarps][kWarpSize], by_query[kStateWarps][kWarpSize];
  launch_dependent_grid();
  const int head = blockIdx.x, token = blockIdx.y, warp = threadIdx.x / kWarpSize, lane = lane_id();
  const int key_size = args.key_size, value_size = args.value_size, first_row = warp * kRowsInWarp;
  const int rows = lane * 4 < value_size ? key_size - first_row : 0;
  const int64_t instance = int64_t(token) * args.value_heads + head;
  float* own = args.state + (instance * key_size + first_row) * value_size + lane * 4;
  Quad state[kRowsInWarp];
#pragma unroll
  for (int row = 0; row < kRowsInWarp; ++row)
    state[row] = row < rows ? reinterpret_cast<const Quad&>(own[row * value_size]) : Quad{};
  const HeadGates gates(args, head);
  const HeadColumns columns(args, head);
  const Quad norm_weights = lanes_quad(args.norm.weight, args.dtype, 0, value_size);

  wait_for_previous_grid();
  const int64_t first = int64_t(token) * columns.stride;
  const Quad query = lanes_quad(args.qkv, args.dtype, first + columns.query, key_size),
             key = lanes_quad(args.qkv, args.dtype, first + columns.key, key_size),
             value = lanes_quad(args.qkv, args.dtype, first + columns.value, value_size),
             z = lanes_quad(args.z.values, args.dtype, token * args.z.stride + head * value_size, value_size);
  const float beta = gates.beta(args, token), decay = gates.decay(args, token);
  const float key_unit = unit_of(key), query_unit = unit_of(query) * rsqrtf(key_size);
  const float overlap = warp_dot(query, key) * query_unit * key_unit;
  const auto of_row = [&](const Quad& quad, int row) {
    return __shfl_sync(kWholeWarp, quad.at[row % 4], (first_row + row) / 4);
  };

  Quad recalled{}, output{};
#pragma unroll
  for (int row = 0; row < kRowsInWarp; ++row) {
    const float k = of_row(key, row), q = of_row(query, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      recalled.at[i] = fmaf(state[row].at[i], k, recalled.at[i]);
      output.at[i] = fmaf(state[row].at[i], q, output.at[i]);
    }
  }
  by_key[warp][lane] = recalled, by_query[warp][lane] = output;
  __syncthreads();
  const auto total = [&](const Quad(&parts)[kStateWarps][kWarpSize]) {
    Quad sum{};
#pragma unroll
    for (int other = 0; other < kStateWarps; ++other) {
      const Quad part = parts[other][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
    }
    return sum;
  };
  Quad delta = total(by_key);
#pragma unroll
  for (int i = 0; i < 4; ++i) delta.at[i] = beta * (value.at[i] - decay * key_unit * delta.at[i]);
#pragma unroll
  for (int row = 0; row < kRowsInWarp; ++row) {
    const float k = of_row(key, row) * key_unit;
#pragma unroll
    for (int i = 0; i < 4; ++i) state[row].at[i] = fmaf(state[row].at[i], decay, k * delta.at[i]);
    if (row < rows) reinterpret_cast<Quad&>(own[row * value_size]) = state[row];
  }
  if (warp > 0) return;

  output = total(by_query);
#pragma unroll
  for (int i = 0; i < 4; ++i) output.at[i] = fmaf(output.at[i], decay * query_unit, overlap * delta.at[i]);
  store_gated(args, instance, output, z, norm_weights);
}

void conv_update(const ConvUpdate& args, Stream stream) {
  const Grid grid{.blocks = ceil_div(args.channels, 256), .threads = 256, .rows = args.tokens};
  launch_early(conv_update_kernel, grid, stream, args);
}

void delta_rule(const DeltaRule& args, Stream stream) {
  const Grid grid{.blocks = args.value_heads, .threads = kStateWarps * kWarpSize, .rows = args.tokens};
  launch_early(delta_rule_kernel, grid, stream, args);
}

}  // namespace narrowcast
