#include "widening_gemm/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Fp6E2M3>(const Gemm&, const MmaTiling&, Stream);
