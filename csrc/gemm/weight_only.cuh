// What the weight-only kernel families share: from a Gemm's run-time properties to their template arguments.
#pragma once

#include "common/dequant.cuh"
#include "common/ptx/grid.cuh"
#include "common/ptx/memory.cuh"
#include "gemm/weight_only.h"

namespace narrowcast {

template <auto kIfTrue, auto kIfFalse, typename Function>
void with_either(bool condition, Function function) {
  using Value = decltype(kIfTrue);
  condition ? function(std::integral_constant<Value, kIfTrue>{})
            : function(std::integral_constant<Value, kIfFalse>{});
}

// Calls `function` with the Dequantizer that `gemm` needs.
template <typename Format, typename Function>
void with_dequant(const Gemm& gemm, Function function) {
  if constexpr (Format::kBits > 8) {
    throw std::invalid_argument("the weight-only kernels take formats of at most 8 bits");
  } else {
    with_either<DType::kBFloat16, DType::kFloat16>(gemm.dtype == DType::kBFloat16, [&]<typename Type>(Type) {
      if constexpr (kHasZeroPoint<Format>) {
        if (gemm.scale_layout.needs_correction())
          return function(Dequantizer<CompactInt4, Type::value, true>{});
        if (gemm.scale_layout.half_columns) return function(Dequantizer<SymmetricInt4, Type::value, true>{});
      }
      with_either<true, kHasZeroPoint<Format> || kHasGlobalScale<Format>>(
          1 << gemm.scale_layout.log_columns < gemm.k || gemm.scale_layout.half_columns,
          [&]<typename Scaled>(Scaled) { function(Dequantizer<Format, Type::value, Scaled::value>{}); });
    });
  }
}

// Only INT4 comes in activation order, so the other formats' kernels have no code for Gemm::starts_early.
template <typename Dequant>
constexpr bool kCanStartEarly = kHasZeroPoint<typename Dequant::Format>;

// Starts to fetch `columns` of channel `n` into L2, with the first of their scales.
template <typename Dequant>
__device__ void prefetch_row(const Gemm& gemm, int group, int n, int first_column, int columns) {
  constexpr int kBits = Dequant::Format::kBits;
  const int64_t row = int64_t(group) * gemm.n + gemm.activation.row_of(n);
  prefetch_to_l2(gemm.codes + (row * gemm.k + first_column) / 8 * kBits,
                 min(columns, gemm.k - first_column) / 8 * kBits);
  prefetch_to_l2(gemm.scales_of(group, n) + (first_column >> gemm.scale_layout.log_columns));
}

// Each family defines this in its kernel.cu, which op_builder compiles once for each format, in parallel.
template <typename Format, typename Tiling>
void launch_format(std::span<const Gemm>, const Tiling&, Stream);

// Each family instantiates this in its dispatch.cu.
template <typename Tiling>
void weight_only_gemm(const std::string& format, std::span<const Gemm> gemms, const Tiling& tiling,
                      Stream stream) {
  with_any_format(format, [&]<typename Format>(Format) { launch_format<Format>(gemms, tiling, stream); });
}

}  // namespace narrowcast
