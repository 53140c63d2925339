// The GEMM that promotes its sums to fp32.
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/promoting_consumer.cuh"

void narrowcast::promoting_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  (gemm.gated() ? launch_gemm<PromotingConsumer<true>> : launch_gemm<PromotingConsumer<false>>)(gemm, tiling,
                                                                                                stream);
}
