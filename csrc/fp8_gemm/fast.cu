#include "fp8_gemm/kernel.cuh"

template void narrowcast::fp8_gemm<false>(const Gemm&, const Fp8Tiling&, Stream);
