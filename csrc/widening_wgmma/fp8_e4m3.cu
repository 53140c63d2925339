#include "widening_wgmma/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Fp8E4M3>(const Gemm&, const WgmmaTiling&, Stream);
