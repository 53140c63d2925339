// The GEMM for few rows, from sm_80 on: 16-bit tokens by narrow weights, which go from memory straight into
// registers and are widened there. Bound by reading the weights.
//
// A block takes 16 or 32 features of one group, and up to 8 or 16 of its tokens. Its warps deal the depth out
// in steps of 128, and add up their sums in a fixed order at the end, so a result is the same from run to
// run. The weights are on the MMA's long side: in a step, the four lanes of a quad read 32 codes each of the
// same rows. The next step's codes are on their way while this one's are multiplied.
#pragma once

#include <algorithm>

#include "common/group_sizes.cuh"
#include "widening_gemm/widen.cuh"
#include "widening_gemm/widening_gemm.h"

namespace narrowcast {

constexpr int kMaxWarps = 16;
constexpr int kStep = 4 * kRun;

// Each group's rows are cut into tiles, and the rows past the last group likewise.
struct TokenTile {
  static constexpr int kNoGroup = -1;

  int group = kNoGroup, first = 0, count = 0;

  __device__ TokenTile(const GroupSizes& sizes, int index, int tokens) {
    int end = sizes.rows;
    if (!sizes.sizes.data) {
      group = 0;
    } else {
      GroupWindow window(sizes);
      // Block 0 reports bad sizes, so it reads them all.
      while ((group == kNoGroup || blockIdx.x == 0) && window.advance()) {
        if (group != kNoGroup) continue;
        const int tiles = ceil_div(window.end_row - window.first_row, tokens),
                  through = warp_prefix_sum(tiles);
        const int owner = __ffs(__ballot_sync(kWholeWarp, index < through)) - 1;
        if (owner < 0) {
          index -= __shfl_sync(kWholeWarp, through, kWarpSize - 1);
          first = window.rows_so_far();
        } else {
          index -= __shfl_sync(kWholeWarp, through - tiles, owner);
          group = __shfl_sync(kWholeWarp, window.group, owner);
          first = __shfl_sync(kWholeWarp, window.first_row, owner);
          end = __shfl_sync(kWholeWarp, window.end_row, owner);
        }
      }
    }
    first += index * tokens;
    count = min(end - first, tokens);
  }
};

// With kGrouped, scales change along a row and multiply the widened weights. Otherwise they multiply the
// sums.
template <typename Format, DType kDType, bool kGrouped, int kFeatures, int kTokens>
struct WarpProduct {
  using Widen = Widening<Format, kDType, kGrouped>;
  static constexpr int kRows = kFeatures / 8, kColumns = kTokens / 8;  // of which a lane reads one in eight

  struct Weights {
    typename Widen::Codes codes[kRows];
    float scales[kRows];
  };

  const WideningGemm& gemm;
  const TokenTile& tile;
  const Divisor& runs_per_scale;
  const uint8_t* row_codes[kRows];
  const float* row_scales[kRows];
  float sums[kRows / 2][kColumns][4] = {};

  __device__ void run(int first_feature) {
    const int runs = gemm.depth / kRun, stride = blockDim.x / kWarpSize * 4;
    const int scales_per_row = kGrouped ? runs_per_scale.divide(runs - 1).quotient + 1 : 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row =
          int64_t(tile.group) * gemm.features + min(first_feature + i * 8 + lane_id() / 4, gemm.features - 1);
      row_codes[i] = gemm.codes + row * runs * Widen::Codes::kBytes;
      row_scales[i] = gemm.scales + row * scales_per_row;
    }
    int first_run = threadIdx.x / kWarpSize * 4;
    // Past the end of a row, a lane reads its last run again and meets zero tokens.
    Weights next = load_weights(min(first_run + lane_id() % 4, runs - 1));
#pragma unroll 1
    for (; first_run < runs; first_run += stride) {
      const Weights weights = next;
      const int run = first_run + lane_id() % 4;
      typename Widen::Tokens tokens[kColumns] = {};
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int token = j * 8 + lane_id() / 4;
        const auto* source = static_cast<const typename Widen::Tokens*>(gemm.tokens);
        if (token < tile.count && run < runs) tokens[j] = source[int64_t(tile.first + token) * runs + run];
      }
      if (first_run + stride < runs) next = load_weights(min(run + stride, runs - 1));
      multiply(weights, tokens);
    }
  }

  __device__ Weights load_weights(int run) const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      weights.codes[i].load(row_codes[i] + run * Widen::Codes::kBytes);
      if constexpr (kGrouped) weights.scales[i] = __ldg(row_scales[i] + runs_per_scale.divide(run).quotient);
    }
    return weights;
  }

  __device__ void multiply(const Weights& weights, const typename Widen::Tokens (&tokens)[kColumns]) {
    const auto widened = [&](int row, int pair) {
      const uint32_t values = Widen::weight_pair(weights.codes[row], pair);
      if constexpr (!kGrouped) return values;
      const float scale = weights.scales[row] * Widen::kUnit;
      return Pairs<kDType>::multiply(values, pack_pair(kDType, scale, scale));
    };
#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair += 2) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        const uint32_t a[] = {widened(i, pair), widened(i + 1, pair), widened(i, pair + 1),
                              widened(i + 1, pair + 1)};
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          Pairs<kDType>::mma(sums[i / 2][j], a,
                             {Widen::token_pair(tokens[j], pair), Widen::token_pair(tokens[j], pair + 1)});
        }
      }
    }
  }
};

// A warp's sums in shared memory. The padding spreads a quad's tokens over the banks.
template <int kFeatures, int kTokens>
using PartialSums = float[kTokens][kFeatures + 4];

template <typename Format, DType kDType, bool kGrouped, int kFeatures, int kTokens>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    widening_kernel(const __grid_constant__ WideningGemm gemm, Divisor token_tiles,
                    const __grid_constant__ Divisor runs_per_scale) {
  extern __shared__ float memory[];
  auto* partial = reinterpret_cast<PartialSums<kFeatures, kTokens>*>(memory);
  // Blocks that read the same weights are neighbours, so all but one find them in L2.
  const auto [feature_tile, token_tile] = token_tiles.divide(blockIdx.x);
  const int first_feature = feature_tile * kFeatures;
  const TokenTile tile({gemm.group_sizes, gemm.groups, gemm.rows, gemm.faults}, token_tile, kTokens);
  if (tile.count <= 0) return;

  const bool in_group = tile.group != TokenTile::kNoGroup;
  // A thread's outputs all have one feature. Its scale and bias are fetched now, to hide their latency.
  const int column = threadIdx.x % kFeatures, feature = first_feature + column;
  const bool real = in_group && feature < gemm.features;
  const float scale =
      real && !kGrouped ? __ldg(gemm.scales + int64_t(tile.group) * gemm.features + feature) : 1;
  const float bias = real && gemm.bias ? load_value(gemm.bias, kDType, feature) : 0;
  if (in_group) {
    WarpProduct<Format, kDType, kGrouped, kFeatures, kTokens> product{gemm, tile, runs_per_scale};
    product.run(first_feature);
#pragma unroll
    for (int i = 0; i < kFeatures * kTokens / kWarpSize; ++i) {
      const int rows = i / 4 / (kTokens / 8), columns = i / 4 % (kTokens / 8);
      partial[threadIdx.x / kWarpSize][columns * 8 + lane_id() % 4 * 2 + i % 2]
             [rows * 16 + lane_id() / 4 + i % 4 / 2 * 8] = product.sums[rows][columns][i % 4];
    }
    __syncthreads();
  }

  if (feature >= gemm.features) return;
  for (int token = threadIdx.x / kFeatures; token < tile.count; token += blockDim.x / kFeatures) {
    float sum = 0;
    for (int warp = 0; in_group && warp < blockDim.x / kWarpSize; ++warp) sum += partial[warp][token][column];
    const double unit =
        Widening<Format, kDType, kGrouped>::kUnit;  // in fp32, no order of these products is safe
    const float value = (kGrouped ? sum : float(sum * unit * scale)) + bias;
    store_value(gemm.output, kDType, int64_t(tile.first + token) * gemm.features + feature, value);
  }
}

template <auto kIfTrue, auto kIfFalse, typename Function>
void with_either(bool condition, Function function) {
  using Value = decltype(kIfTrue);
  condition ? function(std::integral_constant<Value, kIfTrue>{})
            : function(std::integral_constant<Value, kIfFalse>{});
}

template <typename Format, DType kDType, bool kGrouped, int kFeatures, int kTokens>
void launch_tiles(const WideningGemm& gemm, int warps, Stream stream) {
  // Every group, and the rows past the last, may end in a tile that is not full.
  const int token_tiles = gemm.group_sizes.data ? std::min(gemm.rows / kTokens + gemm.groups + 1, gemm.rows)
                                                : ceil_div(gemm.rows, kTokens);
  const Grid grid{int64_t(token_tiles) * ceil_div(gemm.features, kFeatures), warps * kWarpSize,
                  warps * int(sizeof(PartialSums<kFeatures, kTokens>))};
  launch(widening_kernel<Format, kDType, kGrouped, kFeatures, kTokens>, grid, stream, gemm,
         Divisor(token_tiles), Divisor(gemm.scale_columns / kRun));
}

// Each format has a file that instantiates this, so that they compile side by side.
template <typename Format>
void launch_format(const WideningGemm& gemm, const WideningTiling& tiling, Stream stream) {
  with_either<DType::kBFloat16, DType::kFloat16>(gemm.dtype == DType::kBFloat16, [&]<typename Type>(Type) {
    with_either<true, false>(gemm.scale_columns < gemm.depth, [&]<typename Grouped>(Grouped) {
      with_either<16, 32>(tiling.features == 16, [&]<typename Features>(Features) {
        with_either<8, 16>(tiling.tokens == 8, [&]<typename Tokens>(Tokens) {
          launch_tiles<Format, Type::value, Grouped::value, Features::value, Tokens::value>(
              gemm, tiling.warps, stream);
        });
      });
    });
  });
}

}  // namespace narrowcast
