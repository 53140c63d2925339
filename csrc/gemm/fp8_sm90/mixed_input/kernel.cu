// The mixed-input GEMM of one weight format. op_builder compiles this file once for each.
#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mixed_input/mainloop.cuh"
#include "gemm/fp8_sm90/mixed_input/mixed_input.h"

namespace narrowcast {

template <typename Format, ScaleSpan kSpan, bool kCorrects = false>
void launch_mixed_input(const Gemm& gemm, const Fp8Tiling& tiling, void* workspace, Stream stream) {
  if constexpr (kHasZeroPoint<Format> && !kCorrects) {
    if (gemm.scale_layout.needs_correction())
      return launch_mixed_input<Format, kSpan, true>(gemm, tiling, workspace, stream);
  }
  using Whole = MixedInputMainloop<Format, kSpan, kCorrects, KSplit::kNone>;
  using ByBlocks = MixedInputMainloop<Format, kSpan, kCorrects, KSplit::kBlocks>;
  using ByConsumers = MixedInputMainloop<Format, kSpan, kCorrects, KSplit::kConsumers>;
  if (tiling.splits_steps)
    return launch_gemm<FastConsumer<ByConsumers, AnyDType<false>>>(gemm, tiling, {}, stream);
  if (workspace && !gemm.gated() && !gemm.group_sizes.data)
    return launch_gemm<FastConsumer<ByBlocks, AnyDType<false>>>(gemm, tiling, {.workspace = workspace},
                                                                stream);
  const auto launch = gemm.gated() ? launch_gemm<FastConsumer<Whole, AnyDType<true>>>
                                   : launch_gemm<FastConsumer<Whole, AnyDType<false>>>;
  launch(gemm, tiling, {}, stream);
}

template <typename Format>
void mixed_input_gemm(const Gemm& gemm, const Fp8Tiling& tiling, void* workspace, Stream stream) {
  if constexpr (Format::kBits >= 8 || kHasGlobalScale<Format>) {
    throw std::invalid_argument("the mixed-input kernel takes formats of fewer than 8 bits, but not NVFP4");
  } else {
    // INT4's tables are worth sharing, and a row's zero point arrives as a group's does.
    constexpr ScaleSpan kLong = kHasZeroPoint<Format> ? ScaleSpan::kStep : ScaleSpan::kRow;
    const bool is_long = group_columns(gemm.scale_layout) >= (kHasZeroPoint<Format> ? kStep : gemm.k);
    const auto launch =
        is_long ? launch_mixed_input<Format, kLong> : launch_mixed_input<Format, ScaleSpan::kRun>;
    launch(gemm, tiling, workspace, stream);
  }
}

template void mixed_input_gemm<NC_FORMAT>(const Gemm&, const Fp8Tiling&, void* workspace, Stream);

}  // namespace narrowcast
