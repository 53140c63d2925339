// The GEMM that promotes its sums to fp32.
#include <array>

#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/promoting_consumer.cuh"

namespace narrowcast {

template <int kTileN>
constexpr std::array kLaunchers = {launch_gemm<PromotingConsumer<kTileN, false>>,
                                   launch_gemm<PromotingConsumer<kTileN, true>>};

void promoting_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  (tiling.is_wide ? kLaunchers<2 * kPartN> : kLaunchers<kPartN>)[gemm.gated()](gemm, tiling, {}, stream);
}

}  // namespace narrowcast
