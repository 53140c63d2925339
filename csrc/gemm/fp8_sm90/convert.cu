// The GEMM of narrow weights at a large M: a chunk of N is converted to E4M3 in memory, and then multiplied.
// The mixed-input kernel would convert each weight again for every 256 tokens.
//
// A warp converts a row, a quad a step and a lane a run, into the order of the interleaved tokens. It is
// bound by memory.
#include "common/divide.cuh"
#include "common/ptx/memory.cuh"
#include "common/reduce.cuh"
#include "gemm/fp8_sm90/fp8_gemm.h"
#include "gemm/fp8_sm90/to_e4m3.cuh"

namespace narrowcast {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kStep = 4 * kRun, kWarpSteps = kWarpSize / 4;
constexpr int kPieces = kStep / 16;  // of a step, 16 bytes each
constexpr int kBatch = 4;            // runs that a lane has in flight

// Channels `first` to `first + n` of every group, in the kernels' numbering: gate, up, gate, up.
struct Chunk {
  int first, n;
  uint8_t* codes;  // [groups, n, steps x 128]
  float* scales;   // [groups, n, steps], as RescalingMainloop reads them
  uint16_t* bias;  // [groups, n]
};

// A lane's run of codes, and its scale.
template <typename Format>
class ScaledRun {
 public:
  __device__ void load(const uint8_t* codes, const float* scales, const ScaleLayout& layout, int run) {
    run_.load(codes, run);
    word_ = __float_as_uint(__ldg(scales + (run * kRun >> layout.log_columns)));
    if (kHasZeroPoint<Format> && layout.zeros_at)
      zeros_ = __float_as_uint(__ldg(scales + layout.zeros_word(run * kRun)));
    layout_ = &layout, column_ = run * kRun;
  }

  __device__ float largest_scale() const { return fabsf(scale()); }

  __device__ void convert(float inverse_unit, EightCodes (&codes)[4]) const {
    ScalingConverter<Format> converter;
    converter.prepare(scale() * inverse_unit, __float_as_uint(stored()));
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = converter(run_.strands(i));
  }

 private:
  __device__ float stored() const {
    const uint32_t bytes = scale_selector(layout_->half_columns, column_ & layout_->half_columns);
    const float selected = select_scale<Format>(word_, bytes);
    return kHasZeroPoint<Format> ? correct_scale(selected, *layout_, zeros_, column_) : selected;
  }
  __device__ float scale() const { return step_of<Format>(stored()); }

  InterleavedRun<Format> run_;
  uint32_t word_, zeros_ = 0;
  const ScaleLayout* layout_;
  int column_;
};

// A run of NVFP4 is two groups. The row's global scale is left to its last unit.
template <>
class ScaledRun<Nvfp4> {
 public:
  __device__ void load(const uint8_t* codes, const float* scales, const ScaleLayout&, int run) {
    run_.load(codes, run);
    stored_ = __ldg(reinterpret_cast<const uint16_t*>(scales) + run);
  }

  __device__ float largest_scale() const {
    const float2 scales = Fp8E4M3::decode_pair(stored_);
    return max_or_nan(fabsf(scales.x), fabsf(scales.y));
  }

  __device__ void convert(float inverse_unit, EightCodes (&codes)[4]) const {
    const float2 scales = Fp8E4M3::decode_pair(stored_);
    ScalingConverter<Nvfp4> first, second;
    first.prepare(scales.x * inverse_unit, 0), second.prepare(scales.y * inverse_unit, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Codes 0 and 1 of a strand are in the first group.
      const EightCodes a = first(run_.strands(i)), b = second(run_.strands(i));
      codes[i] = {select_bits(0x00ff00ff, a.even, b.even), select_bits(0x00ff00ff, a.odd, b.odd)};
    }
  }

 private:
  InterleavedRun<Nvfp4> run_;
  uint32_t stored_;
};

// The units of a row's steps, eight at a time: the largest scale of each, but for the floor.
class StepUnits {
 public:
  float unit = 0, inverse;
  float change;  // the unit of the step before, over this one

  __device__ void advance(float largest_of_run) {
    const float of_step = team_max(largest_of_run, 4), last_unit = of_last_lane(unit);
    floor_ = fmaxf(of_last_lane(floor_), of_step * kFloorShare);
#pragma unroll
    for (int lanes = 4; lanes < kWarpSize; lanes *= 2)
      floor_ = fmaxf(floor_, __shfl_up_sync(kWholeWarp, floor_, lanes));
    unit = max_or_nan(of_step, floor_), inverse = approximate_reciprocal(unit);
    const float previous = __shfl_up_sync(kWholeWarp, unit, 4);
    change = (lane_id() < 4 ? last_unit : previous) * inverse;
  }

 private:
  __device__ static float of_last_lane(float value) { return __shfl_sync(kWholeWarp, value, kWarpSize - 1); }

  float floor_ = kSmallestUnit;
};

// A quad has a step, whose piece 2 i is its lanes' even codes of word i, and piece 2 i + 1 the odd ones.
// Shared memory turns that into 16 consecutive bytes for each lane. Only the first `count` pieces are stored.
__device__ void store_steps(const EightCodes (&codes)[4], uint4* target, int count) {
  __shared__ uint4 all_steps[kWarps][kWarpSteps][kPieces];
  auto& steps = all_steps[threadIdx.x / kWarpSize];
  const auto piece = [&](int step, int index) { return &steps[step][index ^ step]; };  // swizzled
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    store_matrices<false>(piece(lane_id() % 8, 2 * i + lane_id() / 8),
                          {codes[i].even, codes[i].odd, codes[i + 1].even, codes[i + 1].odd});
  }
  __syncwarp();
  for (const int i : {lane_id(), lane_id() + kWarpSize}) {
    if (i < count) target[i] = *piece(i / kPieces, i % kPieces);
  }
  __syncwarp();
}

template <typename Format>
__global__ void __launch_bounds__(kThreads)
    convert_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Chunk chunk) {
  const int row = global_thread() / kWarpSize, group = row / chunk.n, channel = chunk.first + row % chunk.n;
  if (group >= gemm.groups || (gemm.group_sizes.data && gemm.group_sizes[group] <= 0)) return;
  const int runs = gemm.k / kRun, steps = ceil_div(gemm.k, kStep);
  const uint8_t* const source =
      gemm.codes + (int64_t(group) * gemm.n + gemm.activation.row_of(channel)) * (gemm.k / 8 * Format::kBits);
  uint4* const target = reinterpret_cast<uint4*>(chunk.codes) + int64_t(row) * steps * kPieces;
  float* const scales = chunk.scales + int64_t(row) * steps;

  const float* const global_scale = gemm.scales_of(group, channel) + Nvfp4::global_scale_word(gemm.k);
  const float factor = (kHasGlobalScale<Format> ? Nvfp4::multiplier(__ldg(global_scale)) : 1) / kHeadroom;
  StepUnits units;
  for (int first = 0; first < steps; first += kBatch * kWarpSteps) {
    // Past the end of a row the codes meet zero tokens, and the row's last run is repeated.
    ScaledRun<Format> batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int run = min(4 * (first + i * kWarpSteps) + lane_id(), runs - 1);
      batch[i].load(source, gemm.scales_of(group, channel), gemm.scale_layout, run);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int first_step = first + i * kWarpSteps, step = first_step + lane_id() / 4;
      if (first_step >= steps) break;
      units.advance(batch[i].largest_scale());
      if (lane_id() % 4 == 0 && step > 0 && step < steps) scales[step] = units.change;
      if (lane_id() % 4 == 0 && step == steps - 1) scales[0] = units.unit * factor;
      EightCodes codes[4];
      batch[i].convert(units.inverse, codes);
      store_steps(codes, target + first_step * kPieces, (steps - first_step) * kPieces);
    }
  }
  if (gemm.bias && lane_id() == 0) chunk.bias[row] = *gemm.bias_of(group, channel);
}

// The GEMM of one converted chunk.
Gemm gemm_of(const Chunk& chunk, Gemm gemm) {
  const int steps = ceil_div(gemm.k, kStep);
  gemm.n = chunk.n, gemm.k = steps * kStep;
  gemm.codes = chunk.codes, gemm.scales = chunk.scales, gemm.bias = gemm.bias ? chunk.bias : nullptr;
  gemm.scale_layout = {.group_stride = int64_t(chunk.n) * steps, .row_stride = steps};
  gemm.activation.up_offset = gemm.gated();
  return gemm;
}

}  // namespace

void convert_and_multiply(const std::string& format, const Gemm& gemm, const Fp8Tiling& tiling, int chunk_n,
                          uint8_t* buffer, Stream stream) {
  const int64_t all_steps = int64_t(gemm.groups) * chunk_n * ceil_div(gemm.k, kStep);
  auto* const scales = reinterpret_cast<float*>(buffer + all_steps * kStep);
  const auto multiply = group_columns(gemm.scale_layout) >= gemm.k ? fast_gemm : rescaling_gemm;
  for (int first = 0; first < gemm.n; first += chunk_n) {
    const Chunk chunk{first, std::min(chunk_n, gemm.n - first), buffer, scales,
                      reinterpret_cast<uint16_t*>(scales + all_steps)};
    with_any_format(format, [&]<typename Format>(Format) {
      if constexpr (Format::kBits >= 8) {
        throw std::invalid_argument("only formats of fewer than 8 bits are converted to E4M3");
      } else {
        launch(convert_kernel<Format>, {ceil_div(int64_t(gemm.groups) * chunk.n, kWarps), kThreads}, stream,
               gemm, chunk);
      }
    });
    multiply(gemm_of(chunk, gemm), tiling, {first >> gemm.gated(), gemm.output_n()}, stream);
  }
}

}  // namespace narrowcast
