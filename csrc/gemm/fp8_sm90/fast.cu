// The GEMM of E4M3 weights with fast accumulation.
#include <array>

#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mainloop.cuh"

namespace narrowcast {

template <DType kDType>
constexpr std::array kLaunchers = {launch_gemm<FastConsumer<Mainloop<>, FixedOutput<false, kDType>>>,
                                   launch_gemm<FastConsumer<Mainloop<>, FixedOutput<true, kDType>>>};

void fast_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  const auto launchers =
      gemm.dtype == DType::kBFloat16 ? kLaunchers<DType::kBFloat16> : kLaunchers<DType::kFloat16>;
  launchers[gemm.gated()](gemm, tiling, {}, stream);
}

}  // namespace narrowcast
