#include "gemm/fp8_sm90/kernel.cuh"

template void narrowcast::fp8_gemm<false>(const Gemm&, const Fp8Tiling&, Stream);
