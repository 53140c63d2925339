// One warp's columns of the tokens, which it turns into operands once and keeps for all of its tiles.
//
// Packed weights multiply in fp16 whatever the tokens' type, since FP8 gets there in one instruction and to
// bf16 in five. A power of two brings the largest of a token's 256 values to the top of fp16's range, which
// leaves a bf16 value exact down to 2^-28 of that. The inverse goes into the row's padding.
#pragma once

#include "common/dtype.cuh"
#include "common/ptx/memory.cuh"
#include "decode/block_sum.cuh"
#include "decode/gemv_tiles.cuh"

namespace narrowcast {

template <typename Format>
constexpr DType kOperands = [] {
  if constexpr (Format::kBits == 16) return Format::kDType;
  return DType::kFloat16;
}();

// A lane copies and converts eight values of each row, so it waits for no other lane's copies.
template <typename Format>
class GemvTokens {
  using Layout = GemvLayout<Format>;

 public:
  __device__ GemvTokens(const Gemv& gemv, const Layout& layout, int first_column, char* memory)
      : gemv_(gemv), layout_(layout), first_column_(first_column), own_(memory + lane_id() * 16) {}

  // Starts the copies of `count` rows of `source` to the rows from `first` on.
  __device__ void load(const void* source, int first, int count) const {
    for_each_step([&](char* rows, int column) {
      const auto* values = static_cast<const uint16_t*>(source) + (column < gemv_.k ? column : 0);
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        copy_up_to_16_bytes(shared_address(rows) + (first + i) * Layout::kTokenPitch, values + i * gemv_.k,
                            column < gemv_.k ? 16 : 0);
      }
    });
  }

  // Multiplies by the norm's weight, and returns the sum of squares of token `lane`.
  __device__ float convert(int m, float factor) const {
    const auto from = [&]<DType kDType>() {
      return gemv_.norm.weight ? convert<kDType, true>(m, factor) : convert<kDType, false>(m, factor);
    };
    if constexpr (Format::kBits == 16) return from.template operator()<kOperands<Format>>();
    return gemv_.dtype == DType::kBFloat16 ? from.template operator()<DType::kBFloat16>()
                                           : from.template operator()<DType::kFloat16>();
  }

 private:
  // A token's steps wait for each other. So they have no branch between them, and two tokens go side by side.
  template <DType kDType, bool kHasNorm>
  __device__ float convert(int m, float factor) const {
    float squares = 0;
    for_each_step([&](char* rows, int) {
      float weights[8];
      if (kHasNorm) {
        load_values(rows + (layout_.token_rows - 1) * Layout::kTokenPitch, kDType, weights);
#pragma unroll
        for (float& weight : weights) weight += gemv_.norm.offset;
      }
      int token = 0;
#pragma unroll 1
      for (; token + 1 < m; token += 2)
        squares += convert_rows<kDType, kHasNorm, 2>(rows, token, weights, factor);
      if (token < m) squares += convert_rows<kDType, kHasNorm, 1>(rows, token, weights, factor);
    });
    return squares;
  }

  template <DType kDType, bool kHasNorm, int kCount>
  __device__ static float convert_rows(char* rows, int first, const float (&weights)[8], float factor) {
    float values[kCount][8], squares[kCount] = {};
    uint32_t exponents[kCount];
    rows += first * Layout::kTokenPitch;
#pragma unroll
    for (int row = 0; row < kCount; ++row) load_values(rows + row * Layout::kTokenPitch, kDType, values[row]);
#pragma unroll
    for (int row = 0; row < kCount; ++row) {
      float amax = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = values[row][i];
        if (kHasNorm) squares[row] = fmaf(value, value, squares[row]), value *= weights[i];
        amax = fmaxf(amax, fabsf(value));
      }
      exponents[row] = max(__reduce_max_sync(kWholeWarp, __float_as_uint(amax)) >> 23, 15u);
    }
    // Of two rows, the even lanes sum the first's squares and the odd lanes the second's. `first` is even.
    const bool is_odd = lane_id() % 2;
    float sum = is_odd ? squares[kCount - 1] : squares[0];
    if (kHasNorm) {
      sum += __shfl_xor_sync(kWholeWarp, is_odd ? squares[0] : squares[kCount - 1], 1);
#pragma unroll
      for (int distance = 2; distance < kWarpSize; distance *= 2)
        sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
#pragma unroll
    for (int row = 0; row < kCount; ++row, rows += Layout::kTokenPitch) {
#pragma unroll
      for (float& value : values[row]) value *= __uint_as_float((268 - exponents[row]) << 23);
      store_values(rows, kOperands<Format>, values[row]);
      if (lane_id() == 0)
        *reinterpret_cast<float*>(rows + Layout::kTokenBytes) =
            __uint_as_float((exponents[row] - 14) << 23) * factor;
    }
    return unsigned(lane_id() - first) < kCount ? sum : 0;
  }

  template <typename Function>
  __device__ void for_each_step(Function function) const {
    char* rows = own_;
#pragma unroll 1
    for (int column = first_column_; column < gemv_.k; column += gemv_.tiling.slices * kStageK) {
      function(rows, column + lane_id() * 8);
      rows += layout_.token_rows * Layout::kTokenPitch;
    }
  }

  const Gemv& gemv_;
  const Layout& layout_;
  const int first_column_;
  char* const own_;
};

}  // namespace narrowcast
