#include "widening_gemm/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Fp8E5M2>(const Gemm&, const MmaTiling&, Stream);
