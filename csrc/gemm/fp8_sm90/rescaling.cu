// The GEMM of E4M3 weights that have a scale for each step, with fast accumulation.
#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mainloop.cuh"

void narrowcast::rescaling_gemm(const Gemm& gemm, const Fp8Tiling& tiling, OutputColumns columns,
                                Stream stream) {
  const auto launch = gemm.gated() ? launch_gemm<FastConsumer<RescalingMainloop, AnyDType<true>>>
                                   : launch_gemm<FastConsumer<RescalingMainloop, AnyDType<false>>>;
  launch(gemm, tiling, {.columns = columns}, stream);
}
