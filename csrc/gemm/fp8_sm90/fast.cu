// The GEMM of E4M3 weights with fast accumulation.
#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mainloop.cuh"

namespace narrowcast {

template <DType kDType>
static void launch_fast(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  (gemm.gated() ? launch_gemm<FastConsumer<Mainloop, FixedOutput<true, kDType>>>
                : launch_gemm<FastConsumer<Mainloop, FixedOutput<false, kDType>>>)(gemm, tiling, stream);
}

void fast_gemm(const Gemm& gemm, const Fp8Tiling& tiling, Stream stream) {
  (gemm.dtype == DType::kBFloat16 ? launch_fast<DType::kBFloat16>
                                  : launch_fast<DType::kFloat16>)(gemm, tiling, stream);
}

}  // namespace narrowcast
