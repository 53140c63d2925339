// One token of a Gated DeltaNet layer: the short convolution, and then the delta rule with its gated norm.
//
// A block of the delta rule takes one head's state into registers before it waits: a warp has 16 rows, and a
// lane four columns. The state's products with the key and with the query are added up in one exchange.
#include "common/dtype.cuh"
#include "decode/decode.h"
#include "decode/launch.cuh"
#include "decode/quad.cuh"
#include "decode/warp_sum.cuh"

namespace narrowcast {

constexpr int kMaxConvWidth = 4, kStateWarps = 8, kRowsInWarp = 16;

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

// This lane's four of the `size` values from `first` on, or zeros.
__device__ inline Quad lanes_quad(const void* values, DType dtype, int64_t first, int size) {
  return lane_id() * 4 < size ? load_quad(values, dtype, first + lane_id() * 4) : Quad{};
}

__device__ inline float warp_dot(const Quad& a, const Quad& b) { return warp_sum(dot(a, b)); }

__global__ void __launch_bounds__(kStateWarps* kWarpSize) delta_rule_kernel(const DeltaRule args) {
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
  const float rate = expf(load_value(args.log_decay, args.log_decay_dtype, head));
  const float dt_bias = load_value(args.dt_bias, args.dt_bias_dtype, head);
  const Quad norm_weights = lanes_quad(args.norm.weight, args.dtype, 0, value_size);

  wait_for_previous_grid();
  const int keys = args.key_heads * key_size, key_head = head / (args.value_heads / args.key_heads);
  const int64_t first = int64_t(token) * (2 * keys + args.value_heads * value_size);
  const Quad query = lanes_quad(args.qkv, args.dtype, first + key_head * key_size, key_size),
             key = lanes_quad(args.qkv, args.dtype, first + keys + key_head * key_size, key_size),
             value = lanes_quad(args.qkv, args.dtype, first + 2 * keys + head * value_size, value_size),
             z = lanes_quad(args.z.values, args.dtype, token * args.z.stride + head * value_size, value_size);
  const float beta = sigmoid(load_value(args.b.values, args.dtype, token * args.b.stride + head));
  const float dt = load_value(args.a.values, args.dtype, token * args.a.stride + head) + dt_bias;
  const float decay = expf(-rate * (dt > 20 ? dt : log1pf(expf(dt))));
  const float key_unit = rsqrtf(warp_dot(key, key) + 1e-6f);
  const float query_unit = rsqrtf((warp_dot(query, query) + 1e-6f) * key_size);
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
  const float factor = rsqrtf(warp_dot(output, output) / value_size + args.norm.epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float gain = factor * (norm_weights.at[i] + args.norm.offset) * z.at[i] * sigmoid(z.at[i]);
    if (rows > 0)
      store_value(args.output, args.dtype, instance * value_size + lane * 4 + i, output.at[i] * gain);
  }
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
