// From a problem's run-time properties to the template arguments of the widening kernels.
#pragma once

#include "common/gemm.h"
#include "widening_gemm/widen.cuh"

namespace narrowcast {

template <auto kIfTrue, auto kIfFalse, typename Function>
void with_either(bool condition, Function function) {
  using Value = decltype(kIfTrue);
  condition ? function(std::integral_constant<Value, kIfTrue>{})
            : function(std::integral_constant<Value, kIfFalse>{});
}

// Calls `function` with the Widening that `gemm` needs.
template <typename Format, typename Function>
void with_widening(const Gemm& gemm, Function function) {
  with_either<DType::kBFloat16, DType::kFloat16>(gemm.dtype == DType::kBFloat16, [&]<typename Type>(Type) {
    with_either<true, kHasZeroPoint<Format>>(
        1 << gemm.scale_layout.log_columns < gemm.depth || gemm.scale_layout.half_columns,
        [&]<typename Scaled>(Scaled) { function(Widening<Format, Type::value, Scaled::value>{}); });
  });
}

}  // namespace narrowcast
