// The GEMM of E4M3 weights with fast accumulation.
#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mainloop.cuh"

void narrowcast::fast_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  launch_gemm<FastConsumer<Mainloop>>(gemm, tiling, stream);
}
