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
#include "widening_gemm/variants.cuh"
#include "widening_gemm/widening_gemm.h"

namespace narrowcast {

constexpr int kMaxWarps = 8;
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

// sums[16, 8] += a[16, 16] x b[8, 16]^T
template <DType kDType>
__device__ void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define NC_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kDType == DType::kBFloat16) {
    NC_MMA("bf16");
  } else {
    NC_MMA("f16");
  }
#undef NC_MMA
}

// The order of a dot product is free, so a lane multiplies a whole run of its rows by the same run of tokens.
template <typename Widen, int kFeatures, int kTokens>
struct WarpProduct {
  using Format = Widen::Format;
  using Codes = std::conditional_t<Format::kBits == 8, PackedCodes<Format, kRun>, DealtRun<Format>>;
  using Tokens = Vector<uint32_t, kRun / 2>;
  static constexpr int kRows = kFeatures / 8, kColumns = kTokens / 8;  // of which a lane reads one in eight

  struct Weights {
    Codes codes[kRows];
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
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int feature = min(first_feature + i * 8 + lane_id() / 4, gemm.features - 1);
      row_codes[i] = gemm.codes + (int64_t(tile.group) * gemm.features + feature) * runs * (kRun * Format::kBits / 8);
      row_scales[i] = gemm.scales + gemm.scale_layout.of_row(tile.group, feature);
    }
    int first_run = threadIdx.x / kWarpSize * 4;
    // Past the end of a row, a lane reads its last run again and meets zero tokens.
    Weights next = load_weights(min(first_run + lane_id() % 4, runs - 1));
#pragma unroll 1
    for (; first_run < runs; first_run += stride) {
      const Weights weights = next;
      const int run = first_run + lane_id() % 4;
      Tokens tokens[kColumns] = {};
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int token = j * 8 + lane_id() / 4;
        const auto* source = static_cast<const Tokens*>(gemm.tokens);
        if (token < tile.count && run < runs) tokens[j] = source[int64_t(tile.first + token) * runs + run];
      }
      if (first_run + stride < runs) next = load_weights(min(run + stride, runs - 1));
      multiply(weights, tokens);
    }
  }

  __device__ Weights load_weights(uint32_t run) const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      weights.codes[i].load(row_codes[i], run);
      if constexpr (Widen::kScaled) weights.scales[i] = __ldg(row_scales[i] + runs_per_scale.divide(run).quotient);
    }
    return weights;
  }

  __device__ static CodePair pair_of(const Codes& codes, int pair) {
    if constexpr (Format::kBits == 8) {
      return Widen::spread(codes.words[pair / 2], pair % 2);
    } else {
      return codes.strands(pair % 4).pair(pair / 4);
    }
  }

  __device__ void multiply(const Weights& weights, const Tokens (&tokens)[kColumns]) {
    typename Widen::Scales scales[kRows / 2];
#pragma unroll
    for (int i = 0; Widen::kScaled && i < kRows; i += 2) {
      scales[i / 2] = Widen::prepare(weights.scales[i], weights.scales[i + 1]);
    }
    const auto widened = [&](int row, int pair) {
      return Widen::widen(pair_of(weights.codes[row], pair), scales[row / 2], row % 2);
    };
#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair += 2) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        const uint32_t a[] = {widened(i, pair), widened(i + 1, pair), widened(i, pair + 1),
                              widened(i + 1, pair + 1)};
#pragma unroll
        for (int j = 0; j < kColumns; ++j) mma<Widen::kDType>(sums[i / 2][j], a, tokens[j].at + pair);
      }
    }
  }
};

// A warp's sums in shared memory. The padding spreads a quad's tokens over the banks.
template <int kFeatures, int kTokens>
using PartialSums = float[kTokens][kFeatures + 4];

template <typename Widen, int kFeatures, int kTokens>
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
      real && !Widen::kScaled ? __ldg(gemm.scales + gemm.scale_layout.of_row(tile.group, feature)) : 1;
  const float bias = real && gemm.bias ? load_value(gemm.bias, Widen::kDType, feature) : 0;
  if (in_group) {
    WarpProduct<Widen, kFeatures, kTokens> product{gemm, tile, runs_per_scale};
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
  const typename Widen::Finish finish(scale, bias);
  for (int token = threadIdx.x / kFeatures; token < tile.count; token += blockDim.x / kFeatures) {
    float sum = 0;
    for (int warp = 0; in_group && warp < blockDim.x / kWarpSize; ++warp) sum += partial[warp][token][column];
    store_value(gemm.output, Widen::kDType, int64_t(tile.first + token) * gemm.features + feature, finish(sum));
  }
}

template <typename Widen, int kFeatures, int kTokens>
void launch_tiles(const WideningGemm& gemm, int warps, Stream stream) {
  // Every group, and the rows past the last, may end in a tile that is not full.
  const int token_tiles = gemm.group_sizes.data ? std::min(gemm.rows / kTokens + gemm.groups + 1, gemm.rows)
                                                : ceil_div(gemm.rows, kTokens);
  const Grid grid{int64_t(token_tiles) * ceil_div(gemm.features, kFeatures), warps * kWarpSize,
                  warps * int(sizeof(PartialSums<kFeatures, kTokens>))};
  launch(widening_kernel<Widen, kFeatures, kTokens>, grid, stream, gemm,
         Divisor(token_tiles), Divisor(gemm.scale_layout.columns / kRun));
}

// Each format has a file that instantiates this, so that they compile side by side.
template <typename Format>
void launch_format(const WideningGemm& gemm, const MmaTiling& tiling, Stream stream) {
  with_widening<Format>(gemm, [&]<typename Widen>(Widen) {
    with_either<16, 32>(tiling.features == 16, [&]<typename Features>(Features) {
      with_either<8, 16>(tiling.tokens == 8, [&]<typename Tokens>(Tokens) {
        launch_tiles<Widen, Features::value, Tokens::value>(gemm, tiling.warps, stream);
      });
    });
  });
}

}  // namespace narrowcast
