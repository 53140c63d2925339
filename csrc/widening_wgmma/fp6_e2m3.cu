#include "widening_wgmma/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Fp6E2M3>(const Gemm&, const WgmmaTiling&, Stream);
