// One warp's columns of the tokens, which it turns into operands once and keeps for all of its tiles.
//
// Packed weights multiply in fp16 whatever the tokens' type, since FP8 gets there in one instruction and to
// bf16 in five. A power of two brings the largest of a token's 256 values to the top of fp16's range, which
// leaves a bf16 value exact down to 2^-28 of that. The inverse goes into the row's padding.
#pragma once

#include "common/dtype.cuh"
#include "common/ptx/memory.cuh"
#include "decode/gemv_tiles.cuh"
#include "decode/warp_sum.cuh"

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
    float squares = 0;
    for_each_step([&](char* rows, int) {
      float weights[8];
      if (gemv_.norm.weight) load_16_bit(rows + (layout_.token_rows - 1) * Layout::kTokenPitch, weights);
#pragma unroll 2
      for (int token = 0; token < m; ++token) {
        char* row = rows + token * Layout::kTokenPitch;
        float values[8], square = 0, amax = 0;
        load_16_bit(row, values);
        if (gemv_.norm.weight) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            square = fmaf(values[i], values[i], square);
            values[i] *= weights[i] + gemv_.norm.offset;
          }
          square = warp_sum(square);
          if (lane_id() == token) squares += square;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) amax = fmaxf(amax, fabsf(values[i]));
        const uint32_t exponent = max(__reduce_max_sync(kWholeWarp, __float_as_uint(amax)) >> 23, 15u);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= __uint_as_float((268 - exponent) << 23);
        store_values(row, kOperands<Format>, values);
        if (lane_id() == 0)
          *reinterpret_cast<float*>(row + Layout::kTokenBytes) =
              __uint_as_float((exponent - 14) << 23) * factor;
      }
    });
    return squares;
  }

 private:
  template <typename Function>
  __device__ void for_each_step(Function function) const {
    char* rows = own_;
#pragma unroll 1
    for (int column = first_column_; column < gemv_.k; column += gemv_.tiling.slices * kStageK) {
      function(rows, column + lane_id() * 8);
      rows += layout_.token_rows * Layout::kTokenPitch;
    }
  }

  __device__ void load_16_bit(const void* source, float (&values)[8]) const {
    load_values(source, gemv_.dtype == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16, values);
  }

  const Gemv& gemv_;
  const Layout& layout_;
  const int first_column_;
  char* const own_;
};

}  // namespace narrowcast
