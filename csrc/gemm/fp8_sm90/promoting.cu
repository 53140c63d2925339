// The GEMM that promotes its sums to fp32.
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/promoting_consumer.cuh"

void narrowcast::promoting_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  const auto launch =
      gemm.gated() ? launch_gemm<PromotingConsumer<true>> : launch_gemm<PromotingConsumer<false>>;
  launch(gemm, tiling, {}, stream);
}
